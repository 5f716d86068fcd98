"""One module for each export target.

To add a target, write a module beside `onnx` with a function of `export_onnx`'s signature, and
call it from `Classifier.export`. It converts a `deployed_network.DeployedNetwork`, stores the
result of `describe_preprocessing` with it, and passes `verification.verify_export` before its
file replaces the destination.
"""
