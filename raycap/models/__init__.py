"""The model interface and its families, in plain single-device PyTorch."""
