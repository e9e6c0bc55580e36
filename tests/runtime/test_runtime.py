"""Downloads, matmul precision, mock GPUs, the compilation cache and multi-host setup."""

import os
import shutil
import tomllib
import types

import huggingface_hub
import jax
import numpy as np
import pytest
from flax import nnx
from jax._src import compiler
from jax._src.interpreters import mlir
from packaging.requirements import Requirement

from grounding_jax import Grounder, GroundingError
from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import hf_configs, loading, registry
from grounding_jax.encoders.base import Detector
from grounding_jax.layers import attention
from grounding_jax.layers.linear import Linear
from grounding_jax.runtime import hosts, hub, precision
from grounding_jax.runtime.devices import DeviceGroup
from grounding_jax.runtime.weights import split_weights
from tests.conftest import ROOT


@pytest.fixture
def incomplete_cache(encoders, tmp_path, monkeypatch):
    """Mocks a cache with the default detector's weights but not its tokenizer."""
    complete_directory, requested_revisions = encoders["features.detector"], []
    shutil.copytree(
        complete_directory, tmp_path / "cached", ignore=shutil.ignore_patterns("tokenizer*")
    )

    def download_snapshot(repo, *, revision, allow_patterns, local_files_only):
        if not local_files_only:
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                raise OSError
            requested_revisions.append(revision)
            shutil.copytree(complete_directory, tmp_path / "cached", dirs_exist_ok=True)
        return tmp_path / "cached"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return "google/owlvit-base-patch32", requested_revisions


def test_an_incomplete_cache_is_reported_or_completed_at_the_pinned_revision(
    incomplete_cache, monkeypatch
):
    (name, requested_revisions), resolve_directory = (
        incomplete_cache,
        loading.resolve_directory.__wrapped__,
    )
    with pytest.raises(GroundingError, match=r"lacks its vocabulary .* hf download|lacks its voc"):
        resolve_directory(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert (resolve_directory(name) / "tokenizer.json").exists() and resolve_directory(name)
    assert requested_revisions == [hub._PINNED_REVISIONS[name]]


def test_a_local_encoder_without_its_tokenizer_is_rejected(incomplete_cache, tmp_path):
    with pytest.raises(GroundingError, match="the tokenizer lacks its vocabulary"):
        hf_configs.load_tokenizer(str(tmp_path / "cached"))


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("gpu", "7.0", "float32"),
        ("gpu", "7.5", "float32"),
        ("gpu", "10.0", "BF16_BF16_F32"),
        ("tpu", "", "BF16_BF16_F32"),
    ],
)
def test_auto_precision_depends_on_the_device_capability(
    monkeypatch, platform, capability, expected
):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.delenv("GROUNDING_JAX_PRECISION")
    with precision.use_matmul_precision("auto"):
        assert jax.config.jax_default_matmul_precision == expected


@pytest.mark.parametrize(
    ("cpu_info", "precision_setting", "expected"),
    [
        ("flags : avx2 avx512_bf16", "", True),
        ("flags : amx_bf16 amx_tile", "auto", True),
        ("flags : avx2 avx512f", "", False),
        (None, "", False),
        ("flags : avx512_bf16", "float32", False),
        ("flags : avx2", "bfloat16", True),
    ],
)
def test_cpu_bfloat16_depends_on_cpu_flags_and_the_environment_variable(
    tmp_path, monkeypatch, cpu_info, precision_setting, expected
):
    if cpu_info:
        (tmp_path / "cpuinfo").write_text(cpu_info)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(platform="cpu")])
    monkeypatch.setattr(precision, "_CPU_INFO_PATH", tmp_path / "cpuinfo")
    monkeypatch.setenv("GROUNDING_JAX_PRECISION", precision_setting)
    assert precision.is_bfloat16("auto") == expected and not precision.is_bfloat16("float32")
    with precision.use_matmul_precision("auto"):
        assert jax.config.jax_default_matmul_precision == "float32"
        assert not precision.cpu_bfloat16_matmul.value
    with precision.use_training_precision("auto"):
        assert precision.cpu_bfloat16_matmul.value == expected


@pytest.mark.parametrize("mode", ["jit", "pmap"])
@pytest.mark.parametrize(("width", "is_rounded"), [(256, True), (255, False)])
def test_wide_layers_train_with_rounded_operands(mode, width, is_rounded):
    rng = np.random.default_rng(0)
    x, cotangent = rng.normal(size=(1, 2, 3, 300)), rng.normal(size=(6, width))
    weights, bind = split_weights(Linear(300, width, rngs=nnx.Rngs(0)))

    def compute_gradients(weights, x):
        with precision.cpu_bfloat16_matmul(True):
            y, vjp_function = jax.vjp(lambda weights, x: bind(weights)(x), weights, x)
            weight_gradients, input_gradient = vjp_function(np.float32(cotangent).reshape(y.shape))
        return y, weight_gradients["kernel"], input_gradient

    outputs = DeviceGroup(mode, jax.devices()[:1]).compile_map(compute_gradients)(
        weights, np.float32(x)
    )
    rows, kernel, output_gradient = (
        np.float32(operand).astype(jax.numpy.bfloat16 if is_rounded else float).astype(float)
        for operand in (x.reshape(6, -1), weights["kernel"], cotangent)
    )
    for actual, expected in zip(
        outputs, [rows @ kernel, rows.T @ output_gradient, output_gradient @ kernel.T], strict=True
    ):
        np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=1e-4)


def test_an_invalid_precision_error_names_the_environment_variable(monkeypatch):
    monkeypatch.setenv("GROUNDING_JAX_PRECISION", "half")
    with pytest.raises(GroundingError, match="GROUNDING_JAX_PRECISION must be"):
        precision.is_bfloat16("auto")


def test_cached_bfloat16_weights_equal_the_rounded_weights(encoders, tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDING_JAX_CACHE", str(tmp_path))
    encoder_config = EncoderConfig(name=encoders["features.detector"], image_size=64)

    def load_encoder():
        return registry.resolve_encoder_class(encoder_config.name, Detector).load(encoder_config)

    float32_encoder = load_encoder()
    expected = split_weights(loading.load_in_bfloat16(lambda: float32_encoder))[0]
    loading.load_in_bfloat16(load_encoder)
    monkeypatch.setattr(loading, "_read_tensors", lambda *_: pytest.fail("read again"))
    for name, actual in split_weights(loading.load_in_bfloat16(load_encoder))[0].items():
        np.testing.assert_array_equal(actual, expected[name], strict=True)
    assert expected["image.layers.0.mlp_in.kernel"].dtype == "bfloat16"
    assert (
        expected["head.embed.kernel"].dtype
        == load_encoder().text.projection.kernel.dtype
        == "float32"
    )
    smaller_size, larger_size = sorted(
        path.stat().st_size for path in tmp_path.glob("weights/*/*/*")
    )
    assert smaller_size < larger_size


def test_join_cluster_runs_a_collective_immediately_after_initialization(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: calls.append("join"))
    monkeypatch.setattr(
        hosts.multihost_utils, "sync_global_devices", lambda _: calls.append("collective")
    )
    with hosts.join_cluster(False, "127.0.0.1:1", 2, 0):
        assert calls == ["join", "collective"]


@pytest.mark.parametrize(
    ("hostnames", "visible_devices", "expected"),
    [
        ("abab", None, "2,3"),
        ("aaaa", None, "2"),
        ("aaaa", "4,5,6,7", "2"),
        ("abcd", None, "all"),
        ("aaaa", "2", "all"),  # The user has assigned one GPU to each process.
    ],
)
def test_processes_on_one_machine_partition_its_gpus(
    tmp_path, monkeypatch, hostnames, visible_devices, expected
):
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidia3", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr(hosts, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(
        os, "environ", {"CUDA_VISIBLE_DEVICES": visible_devices} if visible_devices else {}
    )
    monkeypatch.setattr(
        hosts, "gather_from_hosts", lambda view: [[hostname, view[1]] for hostname in hostnames]
    )
    assert hosts._assign_gpus(2) == expected


def test_the_xla_autotune_cache_directory_is_unset():
    """XLA aborts if it cannot write a cache file, whereas JAX only warns."""
    options = compiler.get_compile_options(1, 1)  # Must outlive its nested option objects.
    assert jax.config.jax_compilation_cache_dir
    assert not options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir


@pytest.fixture
def install_mock_gpu(monkeypatch):
    """Returns a function that installs a mock GPU and returns the list of traced kernels."""
    kernels, attend = [], jax.nn.dot_product_attention

    def record_implementation(*inputs, implementation=None):
        kernels.append(implementation)
        return attend(*inputs)

    def install_mock_gpu(capability):
        client = types.SimpleNamespace(platform_version="cuda 12090")
        device = types.SimpleNamespace(platform="gpu", compute_capability=capability, client=client)
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        monkeypatch.setattr(jax.nn, "dot_product_attention", record_implementation)
        return kernels

    return install_mock_gpu


@pytest.mark.parametrize(
    ("capability", "width", "expected"),
    [("9.0", 16, "cudnn"), ("7.5", 16, None), ("9.0", 12, None)],
)
def test_fused_attention_is_requested_only_where_supported(
    install_mock_gpu, capability, width, expected
):
    layer = attention.Attention(width, 2, nnx.Rngs(0))
    precision.cast_linear_layers_to_bfloat16(layer, activations=True)
    kernels = install_mock_gpu(capability)
    jax.eval_shape(layer, np.zeros((1, 4, width), np.float32))
    assert kernels == [expected]


def test_as_jax_uses_no_kernel_that_export_rejects(dga_run, image_file, install_mock_gpu):
    grounder = Grounder(dga_run)
    tower = grounder._engine.encoders.get_image_encoder("detector")
    precision.cast_linear_layers_to_bfloat16(tower, activations=True)
    (function, weights), inputs = grounder.as_jax(), grounder.inputs(image_file, "a circle")
    kernels = install_mock_gpu("9.0")
    jax.eval_shape(function, weights, inputs)
    assert set(kernels) == {None}


def test_the_compilation_cache_key_ignores_a_partitioning_callback_address():
    """cuDNN attention is partitioned by a Python callback, whose address is in the program."""

    def compute_cache_key(address):
        text = f"""module @program {{ func.func @main(%x: tensor<f32>) -> tensor<f32> {{
          %y = stablehlo.custom_call @CustomSPMDPartitioning(%x) {{backend_config = "{address}"}}
            : (tensor<f32>) -> tensor<f32>
          return %y : tensor<f32>
        }} }}"""
        options, devices = compiler.get_compile_options(1, 1), np.array(jax.devices())
        with mlir.make_ir_context():
            program = mlir.ir.Module.parse(text)
            return compiler._get_cache_key(options, devices[0].client, program, devices)

    assert compute_cache_key(1000) == compute_cache_key(2000) is not None


@pytest.mark.parametrize(
    ("python_version", "flax_version", "jax_version", "is_compatible"),
    [
        ("3.14", "0.12.13", "0.12.2", True),
        ("3.12", "0.12.12", "0.11.2", True),
        ("3.12", "0.12.8", "0.11.1", False),
        ("3.12", "0.12.9", "0.11.2", False),
    ],
)
def test_dependency_ranges_allow_only_compatible_flax_and_jax_versions(
    python_version, flax_version, jax_version, is_compatible
):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    versions, marker_environment = (
        {"flax": flax_version, "jax": jax_version},
        {"python_version": python_version},
    )
    assert is_compatible == all(
        versions[requirement.name] in requirement.specifier
        for requirement in map(Requirement, dependencies)
        if requirement.name in versions
        and (not requirement.marker or requirement.marker.evaluate(marker_environment))
    )
