load("@rules_python//python:py_binary.bzl", "py_binary")
load("@rules_python//python:py_library.bzl", "py_library")
load("@rules_python//python:py_test.bzl", "py_test")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "kernels",
    srcs = glob(["pallas_kernels/**/*.py"]),
    imports = ["."],
    deps = [
        "@pypi//absl_py",
        "@pypi//jax",
        "@pypi//jaxlib",
        "@pypi//jaxtyping",
        "@pypi//numpy",
    ],
)

py_library(
    name = "library",
    srcs = glob(["dflash_jax/**/*.py"]),
    data = glob(["dflash_jax/drafters/smollm2-135m-instruct/*"]),
    imports = ["."],
    deps = [
        ":kernels",
        "@pypi//flax",
        "@pypi//huggingface_hub",
        "@pypi//jax",
        "@pypi//jaxtyping",
        "@pypi//jinja2",
        "@pypi//llguidance",
        "@pypi//matplotlib",
        "@pypi//numpy",
        "@pypi//optax",
        "@pypi//orbax_checkpoint",
        "@pypi//safetensors",
        "@pypi//tqdm",
        "@pypi//transformers",
        "@pypi//tyro",
    ],
)

py_binary(
    name = "dflash-jax",
    srcs = ["dflash_jax/cli/__main__.py"],
    main = "dflash_jax/cli/__main__.py",
    deps = [":library"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        ["tests/*.py"],
        exclude = ["tests/test_*.py"],
    ),
    data = [
        "README.md",
        "pyproject.toml",
        "tests/golden/deepseek_v4.npz",
        "tests/golden/outputs.npz",
    ] + glob([
        "docs/*.md",
        "notebooks/*.ipynb",
    ]),
    deps = [
        ":library",
        "@pypi//ml_dtypes",
        "@pypi//pytest",
        "@pypi//scipy",
        "@pypi//tokenizers",
    ],
)

[
    py_test(
        name = path.removeprefix("tests/").removesuffix(".py"),
        size = "large",
        srcs = [
            "tests/__main__.py",
            path,
        ],
        args = [path],
        main = "tests/__main__.py",
        deps = [":test_support"],
    )
    for path in glob(["tests/test_*.py"])
]
