"""Runs a load under random faults, and fails on a wrong token, a failed request or a leak.

cluster    The services, each under a parent that starts it again.
questions  The chats that are asked in every protocol, and the model that answers them.
clients    The load, and the comparison of each reply with the undisturbed one.
faults     What is done to workers, routers, Redis and the disk cache.
watch      The counts of the tiers and the audits, and the size of the disk cache.
__main__   One run, and the checks after it.
"""
