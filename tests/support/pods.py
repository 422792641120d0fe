"""Stands in for a kubelet: runs a rendered StatefulSet's commands and probes as local processes.

Each volume is a folder, and each path under a container's mounts is pointed into it.
"""

import os
import subprocess
import sys
from pathlib import Path

from support import until
from support.services import fetch


class Pod:
    def __init__(self, objects, folder, secrets=None):
        self.spec = objects["StatefulSet"]["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.folder, self.process = folder, None
        self.secrets = secrets or {}
        self._config = objects["ConfigMap"]
        self._claims = objects["StatefulSet"]["spec"]["volumeClaimTemplates"]
        self._starts = 0

    def start(self):
        self._starts += 1
        self._volumes = {c["metadata"]["name"]: self.folder / "claim" for c in self._claims}
        for volume in self.spec["volumes"]:  # all but the claim are new in each pod
            self._volumes[volume["name"]] = self.folder / str(self._starts) / volume["name"]
        for path in self._volumes.values():
            path.mkdir(parents=True, exist_ok=True)
        for volume in self.spec["volumes"]:
            for name, text in self._content(volume).items():
                (self._volumes[volume["name"]] / name).write_text(text)
        for container in self.spec["initContainers"]:
            subprocess.run(**self._launch(container), check=True, timeout=90)
        self.process = subprocess.Popen(**self._launch(self.container))
        until(lambda: self.process.poll() is not None or self.probe("startupProbe") == 200)
        assert self.process.poll() is None

    def delete(self):
        if self.process:
            self.process.terminate()
            assert self.process.wait(60) == 0

    def execute(self, *words):
        launch = self._launch(self.container | {"command": words, "args": []})
        return subprocess.run(**launch, check=True, stdout=subprocess.PIPE, text=True).stdout

    def probe(self, kind):
        request = self.container[kind]["httpGet"]
        return fetch(f"http://127.0.0.1:{self.port(request['port'])}{request['path']}")[0]

    def port(self, name):
        return next(p["containerPort"] for p in self.container["ports"] if p["name"] == name)

    def _content(self, volume):
        if "configMap" in volume:
            assert volume["configMap"]["name"] == self._config["metadata"]["name"]
            return self._config["data"]
        if secret := volume.get("secret"):
            assert secret["secretName"] in self.secrets or secret["optional"]
            return self.secrets.get(secret["secretName"], {})
        return {}

    def _launch(self, container):
        def local(word):
            for mount in container["volumeMounts"]:
                if Path(word).is_relative_to(mount["mountPath"]):
                    inside = Path(word).relative_to(mount["mountPath"])
                    return str(self._volumes[mount["name"]] / inside)
            assert not word.startswith("/"), f"{word} is on the read-only root file system"
            return word

        environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        for variable in container.get("env", []):
            if "valueFrom" in variable:
                assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}
            environment[variable["name"]] = local(variable.get("value", "127.0.0.1"))
        words = [*container["command"], *container.get("args", [])]
        start_in = local(container.get("workingDir", "/var/lib/convoy"))
        return {"args": [local(word) for word in words], "env": environment, "cwd": start_in}
