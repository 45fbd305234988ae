"""What both worker roles share."""
