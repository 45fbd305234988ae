"""The options of every command and service, as frozen pydantic models.

A field is the flag of the same name. `options` has the base class and `flag`, the files named for
a topic have the groups of flags, and `commands` joins the groups into one config for each command.
"""
