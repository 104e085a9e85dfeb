"""The ops that PyTorch rewrites for us while it traces.

These are the rarer ones. Common ops have rules in `fuser.aten`, which are quicker to apply and give better kernels.
Nothing that a library does well belongs here, attention least of all.
"""

_ACTIVATIONS = """
    celu elu glu hardshrink log_sigmoid_forward logit mish _prelu_kernel softplus softshrink threshold
"""
_ELEMENTWISE = """
    deg2rad rad2deg heaviside isneginf isposinf ldexp logaddexp logaddexp2 nan_to_num sinc special_entr special_ndtr
    special_xlog1py xlogy
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss nll_loss_forward nll_loss2d_forward
    smooth_l1_loss soft_margin_loss
"""
_REDUCTIONS = "count_nonzero nansum _weight_norm_interface _adaptive_avg_pool2d"
_MOVEMENT = """
    channel_shuffle eye linspace pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d rot90 _unsafe_masked_index
"""
_GRADIENTS = """
    binary_cross_entropy_backward elu_backward glu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    huber_loss_backward leaky_relu_backward log_sigmoid_backward logit_backward _log_softmax_backward_data mish_backward
    mse_loss_backward native_batch_norm_backward native_dropout_backward native_group_norm_backward
    native_layer_norm_backward _fused_rms_norm_backward _prelu_kernel_backward select_backward sigmoid_backward
    silu_backward slice_backward smooth_l1_loss_backward _softmax_backward_data softplus_backward tanh_backward
    threshold_backward
"""

DECOMPOSED = " ".join([_ACTIVATIONS, _ELEMENTWISE, _LOSSES, _REDUCTIONS, _MOVEMENT, _GRADIENTS]).split()
