"""Helps tests that drive a scheduler or a runner themselves."""

import numpy as np

from kvrelay.engine.batch import StepResults
from kvrelay.engine.request import Output, Token


def all_rows_give(batch, token_id):
    return StepResults([token_id] * batch.num_rows)


def each_output(outputs):
    """Returns a step's outputs as one list, with each request's in their order."""
    plain = zip(outputs.request_ids, outputs.token_ids, strict=True)
    return [Output(each, Token(token_id), None, 0) for each, token_id in plain] + outputs.detailed


def assert_same_tokens(got, expected):
    def each(field, replies):
        return [getattr(token, field) for tokens in replies.values() for token in tokens]

    assert each("id", got) == each("id", expected), (got, expected)
    np.testing.assert_allclose(each("logprob", got), each("logprob", expected), atol=2e-4)
