"""The `kvrelay` command: a file for each subcommand, and the parsing of their flags."""
