"""OpenAI's Responses API.

routes.py has the routes. requests.py translates a body into a chat for the router, with the help of
input_items.py and tools.py. formatter.py formats the reply, whose items are in output_items.py.
"""

from kvrelay.services.gateway.apis.responses.routes import ResponsesProtocol

__all__ = ["ResponsesProtocol"]
