"""The kernels that turn logits into tokens and logprobs, with no sort.

The vocabulary is cut into groups of neighbouring tokens. `summarize` spreads a row over many
programs, and reduces each group to its best score and its total weight. `pick` and `logprobs` then
take a row in one program. They work on those summaries, and read only the groups that can matter.

- A score is a logit after the bias, the penalties and the mask, in float32.
- A row's peak is its best score. A token's weight is exp((score - peak) / temperature).
- A mass is a sum of weights.

Every sum has an order that depends only on its row and on the vocabulary's size. So no tile is
tuned here, and no float is added atomically. Only `sizes` can be imported without torch.
"""
