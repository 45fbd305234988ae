"""`kvrelay bench` sends load to any OpenAI-compatible server, and reports how it kept up.

command.py runs the standard workloads of workloads.py, or has replay.py send a trace that traces.py
has read. Both send their requests through target.py.
"""
