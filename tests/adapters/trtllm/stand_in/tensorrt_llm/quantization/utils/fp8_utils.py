from tensorrt_llm.bindings.kernels import launch


def silu_and_mul_masked_post_quant_fwd(output, output_scale, input, masked_m):
    launch("_silu_and_mul_post_quant_kernel")
    return output_scale
