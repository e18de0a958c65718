"""ONNX Runtime and OpenVINO: a stage is written as ONNX, and run in a session."""
