"""The ops that PyTorch rewrites for us while it traces.

These are the rarer ones. Common ops have rules in `fuser.aten`, which are quicker to apply and give better kernels.
Nothing that a library does well belongs here, attention least of all.
"""

_ACTIVATIONS = """
    celu elu glu hardshrink log_sigmoid_forward logit mish _prelu_kernel softplus softshrink threshold
"""
_ELEMENTWISE = """
    addr deg2rad rad2deg heaviside isneginf isposinf ldexp linalg_cross logaddexp logaddexp2 mvlgamma nan_to_num sinc
    special_entr special_xlog1py xlogy
"""
_LOSSES = """
    binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss
"""
_REDUCTIONS = "count_nonzero dist nansum renorm trace _weight_norm_interface"
_MOVEMENT = """
    block_diag channel_shuffle eye im2col linspace logspace pixel_shuffle pixel_unshuffle rot90 _unsafe_masked_index
"""
_BACKWARD = """
    binary_cross_entropy_backward elu_backward glu_backward huber_loss_backward log_sigmoid_backward logit_backward
    mish_backward _prelu_kernel_backward smooth_l1_loss_backward soft_margin_loss_backward softplus_backward
"""

GRADIENTS = _BACKWARD.split()
DECOMPOSED = " ".join([_ACTIVATIONS, _ELEMENTWISE, _LOSSES, _REDUCTIONS, _MOVEMENT]).split() + GRADIENTS
