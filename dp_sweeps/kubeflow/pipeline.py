"""The pipelines: their steps, their order, and what their pods need of the cluster that k8s/ describes.

kfp copies each step's source alone, so each step imports all that it needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from kfp import dsl, kubernetes


def prepare(ray_address: str, corpus: str, data: str, options: str, spec: str, name: str) -> str:
    import shlex

    from dp_sweeps.kubeflow.jobs import check, run_job

    check(spec, name, data)  # A mistake should show now, not after hours of tokenising.
    if not corpus:
        return data
    arguments = ["prepare", "--public", f"--out={data}", *shlex.split(options), "--", corpus]
    return str(run_job(ray_address, arguments)["path"])


def sweep(ray_address: str, data: str, spec: str, name: str, summary: dsl.Output[dsl.Metrics]) -> str:
    from dp_sweeps.kubeflow.jobs import overrides, run_job, spec_source

    source, files = spec_source(spec)
    settings = [f"--set={key}={value}" for key, value in overrides(name, data).items()]
    swept = run_job(ray_address, ["sweep", *settings, "--", source], files)
    for key in ("runs", "reused", "diverged", "flops"):
        summary.log_metric(key, swept[key])
    return str(swept["curves"])


def fit(ray_address: str, curves: str, name: str, backtest: dsl.Output[dsl.Metrics]) -> str:
    from dp_sweeps.kubeflow.jobs import run_job
    from dp_sweeps.spec import RunError

    law = f"{curves.rpartition('/')[0]}/law.json"
    fitted = run_job(ray_address, ["fit", f"--out={law}", f"--register={name}", "--", curves])
    if not fitted["model_uri"]:
        raise RunError(fitted["warnings"][-1])
    backtest.log_metric("held_out_points", fitted["backtest"]["points"])
    if fitted["backtest"]["points"]:
        for key in ("mean_error", "worst_error"):
            backtest.log_metric(f"{key}_percent", round(100 * fitted["backtest"][key], 3))
    return f"models:/{name}/{fitted['model_version']}"


def report(mlflow_address: str, mlflow_user: str, law: str, page: dsl.Output[dsl.HTML]) -> None:
    import os
    import shutil
    import subprocess
    import tempfile

    server = {"MLFLOW_TRACKING_URI": mlflow_address, "MLFLOW_TRACKING_USERNAME": mlflow_user}
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/report.html"  # Kubeflow's path has no suffix
        subprocess.run(["dp-sweeps", "report", law, f"--out={out}"], env=os.environ | server, check=True)
        shutil.copyfile(out, page.path)


def auto(
    ray_address: str,
    sensitive: str,
    public_text: str,
    epsilon: float,
    options: str,
    yes: bool,
    summary: dsl.Output[dsl.Metrics],
) -> str:
    import shlex

    from dp_sweeps.kubeflow.jobs import run_job

    given = [f"--epsilon={epsilon}", *([f"--public-text={public_text}"] if public_text else [])]
    given += [*shlex.split(options), "--yes" if yes else "--dry-run"]
    result = run_job(ray_address, ["auto", *given, "--", sensitive])
    for key in ("epsilon", "delta", "individuals", "flops", "seconds", "predicted_loss", "eval_loss"):
        if result.get(key) is not None:
            summary.log_metric(key, result[key])
    if (headline := result.get("headline")) and headline["epsilon"] is not None:
        summary.log_metric("headline_epsilon", headline["epsilon"])
    return str(result.get("model", ""))


_RAY = "http://dp-sweeps-head-svc.dp-sweeps.svc:8265"


def _step(image: str, work: Callable[..., Any], retry: str | None = None, **arguments: Any) -> Any:
    """Argo's `retry` policy `OnError` retries a lost pod, and `Always` a failed command too."""
    task = dsl.component(work, base_image=image, install_kfp_package=False)(**arguments)
    # Kubeflow cannot see a corpus change under its address. A repeated sweep skips its finished runs.
    task.set_caching_options(False)
    task.set_cpu_request("100m").set_cpu_limit("2").set_memory_request("512Mi").set_memory_limit("4Gi")
    task.set_env_variable("RAY_AUTH_MODE", "token")
    on_ray = "ray_address" in arguments
    secret = {"auth_token": "RAY_AUTH_TOKEN"} if on_ray else {"mlflow-password": "MLFLOW_TRACKING_PASSWORD"}
    kubernetes.use_secret_as_env(task, "dp-sweeps", secret)
    if retry:  # Argo counts the maximum, by default 1 hour, from the first start, and ends any retry there.
        task.set_retry(3, backoff_duration="60s", backoff_max_duration="365d", policy=retry)
    kubernetes.add_pod_label(task, "dp-sweeps/client", "true")  # for the network policies
    return kubernetes.set_security_context(task, 1000, 1000, run_as_non_root=True)


def build(image: str) -> Any:
    @dsl.pipeline(name="dp-sweeps")
    def pipeline(
        spec: str,
        name: str,
        data: str,
        corpus: str = "",
        prepare_options: str = "",
        ray_address: str = _RAY,
        mlflow_address: str = "http://mlflow.dp-sweeps.svc:5000",
        mlflow_user: str = "admin",
    ) -> str:
        """Prepare public text, sweep, fit and register a scaling law, and report on it.

        Args:
            spec: A sweep's spec as YAML text, or the name of a shipped one.
            name: Names the sweep and the registered law.
            data: Where the prepared dataset goes, such as s3://BUCKET/data/public.
            corpus: Public text to prepare, such as s3://BUCKET/corpus/. Empty if `data` is ready.
            prepare_options: More options of `dp-sweeps prepare`, such as --seq-len 128.
            ray_address: Ray's job server.
            mlflow_address: The MLflow server that the Ray cluster uses.
            mlflow_user: Whose password the secret holds.
        """
        step = partial(_step, image, ray_address=ray_address, name=name)
        # Bad input should fail at once. A sweep runs for days, and may lose its pod or Ray's head.
        prepared = step(prepare, "OnError", corpus=corpus, data=data, options=prepare_options, spec=spec)
        swept = step(sweep, "Always", data=prepared.output, spec=spec)
        law = step(fit, curves=swept.outputs["Output"]).outputs["Output"]
        _step(image, report, mlflow_address=mlflow_address, mlflow_user=mlflow_user, law=law)
        return law

    return pipeline


def build_auto(image: str) -> Any:
    @dsl.pipeline(name="dp-sweeps-auto")
    def pipeline(
        sensitive: str,
        epsilon: float,
        options: str,
        public_text: str = "",
        yes: bool = False,
        ray_address: str = _RAY,
    ) -> str:
        """Go from sensitive text and a budget to a private model, whose address is the output.

        Args:
            sensitive: The text to protect, such as s3://BUCKET/messages/, or a prepared dataset.
            epsilon: The privacy budget.
            options: More options of `dp-sweeps auto`, such as --hours 8 --user-column author.
            public_text: Similar public text to sweep on. If empty, rules of thumb plan the run.
            yes: Whether to spend privacy. If not, the step only shows the design and its cost.
            ray_address: Ray's job server.
        """
        given = {"sensitive": sensitive, "public_text": public_text, "epsilon": epsilon, "options": options}
        # A repeated job resumes, and spends nothing twice.
        return _step(image, auto, "Always", ray_address=ray_address, yes=yes, **given).outputs["Output"]

    return pipeline
