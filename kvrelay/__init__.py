"""An LLM inference server with prefill and decode as separate services.

The Python API is `kvrelay.client` and the stubs `kvrelay.proto.v1.inference_pb2` and
`inference_pb2_grpc`. Every other module is internal and may change in any release.
"""
