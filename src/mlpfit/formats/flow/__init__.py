"""Graphs of array operations, as ONNX, TensorFlow and a run of PyTorch give them.

A reader orders its calls with `ordering`, and replays them on a `Flow` of `operations`. That gives
`nodes`, in which `chain` finds the layers, with `formulas` for whatever has been spelt out.
"""
