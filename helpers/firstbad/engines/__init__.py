"""Build and run TensorRT engines. A workaround imports these files, and a repro.py holds a copy of them.

So they import nothing of firstbad but each other.
"""
