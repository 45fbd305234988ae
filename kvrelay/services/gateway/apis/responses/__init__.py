"""OpenAI's Responses API.

routes.py has the routes. requests.py translates a body into a chat for the router, with the help of
input_items.py and tools.py. formatter.py formats the reply, whose items are in output_items.py.

With --response-store-ttl, store.py keeps responses. history.py puts them into later prompts,
storing.py and background.py write them, and stored_routes.py reads them.
"""

from kvrelay.services.gateway.apis.responses.routes import ResponsesProtocol

__all__ = ["ResponsesProtocol"]
