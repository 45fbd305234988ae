"""`kvrelay run-batch` answers a file of requests, in the format of OpenAI's Batch API.

lines.py reads the input into the ledger of ledger.py. run.py sends each line that has no answer yet
through server.py, and output.py writes the rows of rows.py as they finish.
"""
