"""`pipeline`: the Kubeflow pipeline, compiled."""

from importlib.metadata import version

from dp_sweeps.commands.command import Command, Warned, say
from dp_sweeps.options import AnyPath, Switch, option
from dp_sweeps.spec import InputError, flag
from dp_sweeps.store.files import locate, replacing


class PipelineResult(Warned):
    pipeline: str
    image: str


class PipelineCommand(Command):
    """Compile the Kubeflow pipeline: prepare, sweep, fit and register, report."""

    positional = ("out",)

    out: AnyPath = option("The file to write, which you upload to Kubeflow Pipelines.", metavar="FILE.yaml")
    image: str | None = option("The dp-sweeps image, as your cluster pulls it.", None, metavar="IMAGE")
    auto: Switch = option("Run `dp-sweeps auto` instead: from two texts to a private model.", False)

    def run(self) -> PipelineResult:
        path = locate(self.out)
        if path.suffix.lower() not in (".yaml", ".yml") or path.is_dir():
            raise InputError(
                f"The pipeline is one YAML file. Name a file that ends in .yaml, not {path}.", "out"
            )
        image = self.image
        warnings = []
        if image is None:
            image = f"dp-sweeps:{version('dp-sweeps')}"
            warnings.append(
                f"The steps run in {image}. If your cluster pulls it from a registry, give {flag('image')}."
            )
        elif image.split() != [image]:
            raise InputError(
                f"{image!r} is not an image's name, such as registry.example.com/dp-sweeps:1.0.", "image"
            )
        try:
            from kfp.compiler import Compiler

            from dp_sweeps.kubeflow.pipeline import build, build_auto
        except ImportError as error:
            raise InputError(f"This needs dp-sweeps installed with its `kubeflow` extra: {error}") from None
        with replacing(path) as scratch:
            named = scratch.with_suffix(".yaml")  # kfp refuses an ending in capitals.
            Compiler().compile((build_auto if self.auto else build)(image), str(named))
            named.replace(scratch)
        return {"pipeline": str(path), "image": image, "warnings": warnings}

    @staticmethod
    def show(result: PipelineResult) -> None:
        say(f"Pipeline: {result['pipeline']}")
