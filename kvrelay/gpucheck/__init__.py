"""`kvrelay doctor --gpu`: all that needs a GPU, checked offline and with random weights.

`parts` lists the checks, and `report` runs each in a process of its own. Those two can be imported
without torch.
"""
