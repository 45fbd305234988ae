"""Decides when a prompt that is computed for another worker asks that worker for pages."""

from collections.abc import Sequence

from kvrelay.kvtransfer.outgoing import PromptHandoff, State

# Pages are reserved for this many steps ahead. That keeps the sender busy, and ties up few pages.
_STEPS_RESERVED_AHEAD = 2


def next_to_ask(handoffs: Sequence[PromptHandoff], step_tokens: int) -> list[PromptHandoff]:
    """Returns the queued handoffs whose prompts will be computed within the next steps.

    What is asked of one receiver counts against it alone, so a full one blocks no other.
    """
    begun = [each for each in handoffs if each.state in (State.ASKED, State.PUSHING)]
    queued = [each for each in handoffs if each.state is State.QUEUED]
    further_choices = _further_choices(handoffs)
    horizon_tokens = _STEPS_RESERVED_AHEAD * step_tokens
    # Once a handoff has to wait, no later one to the same receiver may overtake it. The exception
    # is that a request's further choice holds up only other further choices.
    full_targets: set[str] = set()
    full_for_further_choices: set[str] = set()

    chosen = []
    for handoff in sorted(queued, key=lambda each: each.sequence.priority):
        is_further_choice = handoff in further_choices
        blocked_targets = full_for_further_choices if is_further_choice else full_targets
        if handoff.target in blocked_targets:
            continue
        tokens_ahead = sum(
            other.sequence.num_unscheduled_tokens
            for other in begun
            if _waits_for(handoff, other, is_further_choice)
        )
        if tokens_ahead < horizon_tokens:
            chosen.append(handoff)
            begun.append(handoff)
        else:
            blocked_targets.add(handoff.target)
            full_for_further_choices.add(handoff.target)
    return chosen


def _further_choices(handoffs: Sequence[PromptHandoff]) -> set[PromptHandoff]:
    """Returns the handoffs for which an earlier choice of the same request is still here."""
    further_choices = set()
    seen_parents = set()
    for handoff in handoffs:
        if handoff.parent_id in seen_parents:
            further_choices.add(handoff)
        elif handoff.parent_id:
            seen_parents.add(handoff.parent_id)
    return further_choices


def _waits_for(handoff: PromptHandoff, other: PromptHandoff, is_further_choice: bool) -> bool:
    """Says whether a queued handoff has to count the work of one that has begun."""
    # A prompt passes only one of twice its length, which bounds the pages that passed ones hold.
    is_more_urgent = handoff.sequence.priority < other.sequence.priority
    is_much_shorter = 2 * len(handoff.sequence.tokens) <= len(other.sequence.tokens)
    if is_more_urgent and is_much_shorter:
        return False
    if other.state is State.PUSHING:
        return True
    if other.target != handoff.target:
        return False
    # A receiver may keep another request's choice waiting for as long as its siblings run.
    may_be_held_back = other.parent_id not in ("", handoff.parent_id)
    return is_further_choice or not may_be_held_back
