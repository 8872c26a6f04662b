"""`fp8 plugins`: lists the installed plugins and the state of their patch points."""

import contextlib
import sys
from typing import Any

from fp8cli.commands.options import Json
from fp8cli.commands.output import show_json, show_table, tell
from fp8cli.errors import Fp8Error


def plugins(as_json: Json = False) -> None:
    """List each plugin, its targets' versions, and whether its patch points are still there."""
    from fp8cli.patching.discovery import installed_plugins

    with contextlib.redirect_stdout(sys.stderr):  # Some packages print when imported.
        found = installed_plugins()
        listed = [_describe_plugin(plugin) for plugin in found]
    if as_json:
        show_json({"schema": 1, "plugins": listed})
    else:
        rows = []
        for plugin in listed:
            rows += [(plugin["name"], "", "", "broken", "")] if plugin["error"] else []
            rows += [
                (plugin["name"], p["target"], p["version"] or "", p["status"], p["point"]) for p in plugin["points"]
            ]
        show_table(("plugin", "target", "version", "status", "patch point"), rows)

    points = [point for plugin in listed for point in plugin["points"]]
    warnings = [plugin.complaint for plugin in found if plugin.error]
    warnings += [point["error"] for point in points if point["status"] == "import fails"]
    for warning in dict.fromkeys(warnings):
        tell(warning, "yellow")
    if moved := [point["error"] for point in points if point["status"] == "moved"]:
        raise Fp8Error(moved[0])


def _describe_plugin(plugin: Any) -> dict[str, Any]:
    from fp8cli.patching.discovery import version_of
    from fp8cli.patching.hooks import examine

    points = [
        {"target": point.package, "version": version_of(point.package), "point": str(point)}
        | examine(plugin.name, point)._asdict()
        for point in plugin.points
    ]
    return {"name": plugin.name, "source": plugin.source, "error": plugin.error, "points": points}
