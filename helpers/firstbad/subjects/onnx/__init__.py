"""An .onnx file as the search sees it. Never imports torch."""
