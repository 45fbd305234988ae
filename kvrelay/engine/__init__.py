"""Schedules sequences into steps, and runs those steps on a back end."""
