"""Turn a trained model into files that other programs can load, check them, and upload them.

`export.py` is the entry point. It calls `merge.py` to plan what an adapter changes, and `weights.py` to write the
merged safetensors. The `gguf` modules and `modelfile.py` write for llama.cpp and Ollama. `check.py` compares an export
with its genesis, the original model whose layout it keeps. `hub.py` and `card.py` upload to the Hugging Face Hub.

An encoder or an n-gram model has nothing to merge. `encoders.py` copies it, and the `onnx` modules write its graph.
"""
