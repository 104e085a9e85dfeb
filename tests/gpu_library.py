"""Call a GPU's library as a program in C would: by `fuser_run`, on tensors that may be on the GPU."""

import ctypes

import torch

from fuser.runtime.archive.manifest import Slot
from fuser.runtime.archive.trees import labelled_results
from fuser.runtime.loading import dlpack, library
from fuser.runtime.python.support.conversions import to_plain
from fuser.torch_private import running

CUDA = 2  # as DLPack numbers it


def this_target():
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def described(tensor):
    found = dlpack.layout(to_plain(tensor.dtype), tensor.shape, tensor.stride())
    found.data = tensor.data_ptr()
    if tensor.is_cuda:
        found.device_type, found.device_index = CUDA, tensor.device.index
    return found


class GpuLibrary:
    def __init__(self, program, target=None):
        self.archive = program._archive
        self.model = library.NativeModel(self.archive, target or this_target())
        self.state = library.NativeState(self.model, None)

    def run(self, name, *operands, stream=None):
        """An entry point's results, from its tensors in order. The default stream is PyTorch's too."""
        entry, error = self.model.entries[name], library._CError()
        given = [described(each) if torch.is_tensor(each) else each for each in operands]
        results = (ctypes.c_void_p * entry.result_count)()
        call = library._CCall(entry.number, len(given), (dlpack.DLTensor * len(given))(*given), results, len(results))
        call.stream = stream and stream.cuda_stream
        if status := self.model.library.fuser_run(self.state.handle, ctypes.byref(call), ctypes.byref(error)):
            raise error.exception(status)
        return [running.from_capsule(dlpack.capsule_of(each)) for each in results]

    def __call__(self, **arguments):
        """As the model is called, if it takes keywords and returns a dict."""
        entry = self.archive.manifest.entries["forward"]
        results = self.run("forward", *(arguments[each.label] for each in entry.operands))
        return {key: results[at.position] for key, at in labelled_results(entry).items() if isinstance(at, Slot)}
