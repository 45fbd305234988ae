"""Internal. The commands, and the supervisor behind `kvrelay serve`."""
