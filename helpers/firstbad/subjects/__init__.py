"""What is judged: a torch model, an .onnx file or a decoding loop."""
