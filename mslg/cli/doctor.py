import json
from pathlib import Path
from typing import Annotated

from typer import Option

from mslg.cli.options import Json, Model
from mslg.errors import MslgError


def doctor(
    model: Model = None,
    verify: Annotated[bool, Option("--verify", help="Build, check and time every backend, and write a file.")] = False,
    out: Annotated[Path, Option(help="The file that --verify writes.")] = Path("mslg-doctor.json"),
    as_json: Json = False,
) -> None:
    """Show which backends this machine can run, and why the others are unavailable."""
    from mslg.runtime.inference.networks import open_network

    open_network(model)
    if verify:
        _run_verification(model, out, as_json)
    else:
        _print_backends(model, as_json)


def _print_backends(model: str | None, as_json: bool) -> None:
    from mslg.runtime.inference.backends.registry import FAMILIES, iterate_default_order
    from mslg.runtime.inference.embedder import Embedder

    statuses = {}
    for family, load_family in FAMILIES.items():
        try:
            runtime_description = load_family().describe()
            with Embedder(model, family) as embedder:
                statuses[family] = {"works": True, "detail": f"{embedder.backend}: {runtime_description}"}
        except MslgError as error:
            statuses[family] = {"works": False, "detail": str(error)}
    default_family = next((family for family in iterate_default_order() if statuses[family]["works"]), None)
    if as_json:
        print(json.dumps({"default": default_family, "backends": statuses}, indent=2))
    else:
        for family, status in statuses.items():
            print(f"{family:9} {'works' if status['works'] else 'no':6} {status['detail']}")
        print(f"Default: {default_family or 'none'}")
    if not default_family:
        raise MslgError('No backend works. In the mslg directory, run: pip install ".[cpu]"')


def _run_verification(model: str | None, out: Path, as_json: bool) -> None:
    from mslg.evaluation import verification
    from mslg.filesystem import write_atomically

    checks = list(verification.verify_backends(model))
    report_json = json.dumps(verification.describe_machine() | {"checks": checks}, indent=2)
    if Path.home().parent != Path.home():
        report_json = report_json.replace(f"{Path.home()}/", "~/")
    write_atomically(out, report_json.encode())
    if as_json:
        print(report_json)
    else:
        for check in checks:
            outcome = {True: "passed", False: "FAILED", None: "absent"}[check["passed"]]
            print(f"{check['check']:28} {outcome}  {check['detail']}")
        print(f"Wrote {out}. It holds no footage.")
    if failed_checks := [check["check"] for check in checks if check["passed"] is False]:
        raise MslgError(f"These checks failed: {', '.join(failed_checks)}. Please send us {out}.")
