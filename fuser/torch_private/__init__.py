"""Every private name of PyTorch that fuser uses, and every patch of it. All of it works on torch 2.11 to 2.14.

This is a bottom layer: it imports nothing else of fuser's, so callers pass in what it needs and raise their own errors.

    running            what a compiled program needs at run time; imports no tracer
    operators          schemas and overloads; imports no tracer
    fakes              fake tensors and symbolic sizes
    context, state     the modes and settings of a thread: reading them, and restoring them
    frames             how Dynamo traces a Python frame
    dynamo             what Dynamo's graph says about its inputs and nodes
    recompilations     Dynamo's record of earlier compilations, for reports
    aot_autograd       tracing to ATen ops; with forward_metadata, autograd_function and totals
    retracing          tracing Dynamo's graph again, later and with new symbols
    batching           the insides of `vmap`
    export_tracing     `torch.export` with symbols of our own; with export_guards and exported_programs
    patches            everything that fuser changes in PyTorch, each with its reason
    per_thread         how a patch is kept from other threads
"""
