"""The `kvrelay` command: a file for each subcommand, and the parsing of their flags.

`main` is the entry point, and `flags` lists the subcommands. `parser` turns a config's fields into
argparse flags, with the help of `config_file` and `vllm_flags`.
"""
