"""An ONNX file as the search sees it. Never imports torch."""
