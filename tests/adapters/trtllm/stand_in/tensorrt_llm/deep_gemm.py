"""These are native functions in the real one, so their parameters have no names."""

from tensorrt_llm.bindings.kernels import launch


def fp8_gemm_nt(*_args, **_options):
    launch("sm100_fp8_gemm_1d1d_impl")


fp8_m_grouped_gemm_nt_masked = fp8_gemm_nt
