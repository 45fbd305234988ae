"""The options of every command and service. Each field is the flag of its name."""
