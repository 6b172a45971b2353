"""A common interface to TensorRT, ONNX Runtime, OpenVINO and PyTorch, for the embedder and the detector."""
