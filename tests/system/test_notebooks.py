"""Flows in notebooks: the reader, and a real kernel that submits to nodes started with flags."""

import json
import os
import re
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial

import nbformat
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from support.services import hold_port

from convoyfl import FlowError
from convoyfl.bundle.notebook import Notebook

HEAD = "#| default_exp experiment"


def save(path, cells):
    """A cell that starts with `## ` is Markdown."""
    texts = [textwrap.dedent(cell).strip("\n") for cell in cells]
    notebook = new_notebook(
        cells=[(new_markdown_cell if text[:3] == "## " else new_code_cell)(text) for text in texts]
    )
    nbformat.write(notebook, path)
    return notebook


@pytest.fixture
def read(tmp_path):
    def read(*cells):
        save(tmp_path / "study.ipynb", [HEAD, *cells])
        return Notebook.read(tmp_path / "study.ipynb")

    return read


def names(notebook):
    exec(notebook.source, namespace := {})
    return {name: value for name, value in namespace.items() if len(name) == 1}


def test_exported_cells_are_joined_in_order_however_the_mark_is_spelt(read):
    notebook = read(
        "#| export\na = 1",
        "## Text\n#| export",
        "b = 2\n#| export",
        "# | export\nc = a + 1",
        "# A remark first\n\n#|export \nd = c + 1",
        "#| exporter\ne = 5",
    )
    assert names(notebook) == {"a": 1, "c": 2, "d": 3}
    assert [cell for cell, _ in notebook.cells] == [2, 5, 6]


def test_magics_are_dropped_and_python_that_looks_like_them_is_kept(read):
    notebook = read(
        "#| export\n%matplotlib inline\n!ls \\\n  -l\nif True:\n    !echo it's\nlen?\nx = !ls",
        "#| export\na = (7\n% 4\n!= 0)\nb = '''\n!pip install text\n'''",
        "%%time\n#| export\nc = 3",
        "#| export\n%%bash\nd=4",
        "#| export\n%time e = 5",
    )
    assert names(notebook) == {"a": True, "b": "\n!pip install text\n", "c": 3}
    assert notebook.requirements == []


@pytest.mark.parametrize(
    ("line", "requirements"),
    [
        ("!pip install a b==1.0 -q", ["a", "b==1.0"]),
        ("%pip install -U 'a>=2' \\\n    b[x]  # c", ["a>=2", "b[x]"]),
        ("pip install a", ["a"]),
        ("!pip -q install a", ["a"]),
        ("!python3 -m pip install a -i https://example.org/simple > /dev/null", ["a"]),
        ("!pip install a; pip install b && echo done", ["a", "b"]),
        (
            "!pip install git+https://example.org/a.git#egg=a",
            ["git+https://example.org/a.git#egg=a"],
        ),
        ("!pip install git+https://example.org/openfl.git openfl==1.9 convoyfl[ray]", []),
        ("!pip install -r more.txt", ["a >= 1", "b"]),
        ("!pip install --requirement=more.txt", ["a >= 1", "b"]),
        ("!pip install -qr more.txt", ["a >= 1", "b"]),
        ("!pip install -e ../..", []),
        ("# !pip install a", []),
    ],
)
def test_requirements_come_from_pip_lines(read, tmp_path, line, requirements):
    (tmp_path / "more.txt").write_text("a >= 1  # why\n\n--pre\nb\n-r more.txt\n")
    assert read(f"#| export\n{line}", "!pip install unexported").requirements == requirements


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("#| export\nx = 1\ndef f(:", "cell 2, line 3: "),
        ("#| export\n!pip install -r gone.txt", "gone.txt cannot be read"),
        ("#| export\n!pip install 'a", "cell 2, line 2: "),
        ("x = 1", "no cell that starts with `#| export`"),
    ],
)
def test_a_broken_notebook_is_refused_with_the_place(read, cell, message):
    with pytest.raises(FlowError) as caught:
        read(cell)
    assert message in str(caught.value)


def test_a_file_that_is_missing_unmarked_or_no_notebook_is_refused_with_the_cure(tmp_path):
    path = tmp_path / "study.ipynb"
    with pytest.raises(FlowError, match=r"cannot be read.*Save it"):
        Notebook.read(path)
    save(path, ["#| export\nx = 1"])
    with pytest.raises(ValueError, match=r"has no `#\| default_exp experiment` line"):
        Notebook.read(path)
    for text in ("x = 1", json.dumps({"worksheets": []})):
        path.write_text(text)
        with pytest.raises(FlowError, match="is not a Jupyter notebook"):
            Notebook.read(path)


SITE_FILES = {
    "private_attributes.py": """
        def load(shard, table, note):
            return {"rows": table[shard::2], "note": note + open("../note.txt").read()}

        table = [1.0, 2.0, 3.0, 10.0]
        north = {"rows": table[0::2], "note": "from a dict"}
        centre = {"bonus": 100}
    """,
    "note.txt": " and a file",
}
DIRECTOR_YAML = """
    settings:
      listen_host: localhost
      listen_port: {port}
      envoy_health_check_period: 5  # in seconds
    aggregator:
      private_attributes: private_attributes.centre
"""
ENVOY_YAML = """
    settings:
      director_host: localhost
      director_port: {port}
    params:
      install_requirements: false
    North:
      private_attributes: private_attributes.north
    South:
      callable_func:
        template: private_attributes.load
        settings:
          shard: 1
          table: private_attributes.table
          note: data.csv
"""

STUDY = [
    "## A study",
    HEAD,
    """
    #| export
    %config Completer.use_jedi = False
    if False:
        !pip install numpy
    import numpy as np

    from convoyfl import Aggregator, Collaborator, FLSpec, LocalRuntime, aggregator, collaborator
    import scaling
    """,
    '''
    # | export
    class Mean:
        def __init__(self):
            self.value = np.zeros(1)

    class Study(FLSpec):
        def __init__(self, model=None, rounds=3, **kwargs):
            """A docstring
            of two lines.
            """
            super().__init__(**kwargs)
            self.model, self.rounds, self.divisor = model, rounds, 1

        @aggregator
        def start(self):
            """Another docstring
            of two lines.
            """
            self.collaborators, self.round = self.runtime.collaborators, 0
            self.next(self.train, foreach="collaborators")

        @collaborator
        def train(self):
            self.model.value += scaling.double(np.mean(self.rows)) * RATE
            self.said = f"{self.note}"
            self.next(self.join)

        @aggregator
        def join(self, inputs):
            self.model.value = sum(i.model.value for i in inputs) / len(inputs)
            self.notes = [i.said for i in inputs]
            self.round += 1 // self.divisor
            print("joined round", self.round)
            if self.round < self.rounds:
                self.next(self.train, foreach="collaborators")
            else:
                self.next(self.end)

        @aggregator
        def end(self):
            self.score = self.model.value[0] + self.bonus
    ''',
    "RATE = 0.5",
    """
    #| export
    aggregator = Aggregator()
    aggregator.private_attributes = {"bonus": 0}
    collaborators = [Collaborator(name=name) for name in ("North", "South")]
    for collaborator in collaborators:
        collaborator.private_attributes = {"rows": [1.0], "note": ""}
    local_runtime = LocalRuntime(aggregator=aggregator, collaborators=collaborators)
    model = Mean()
    flflow = Study(model, rounds=2, checkpoint=True)
    flflow.runtime = local_runtime
    flflow.run()
    """,
    """
    #| export
    from convoyfl import FederatedRuntime

    director_info = {"director_node_fqdn": "localhost", "director_port": PORT, **FILES}
    federated_runtime = FederatedRuntime(
        collaborators=["North", "South"],
        director=director_info,
        notebook_path="./study.ipynb",
        tls=USES_TLS,
    )
    """,
    "federated_runtime.get_envoys()",
    """
    #| export
    flflow = Study(Mean(), rounds=2, checkpoint=True)
    flflow.runtime = federated_runtime
    flflow.run()
    """,
    "print(flflow.score, type(flflow.model) is Mean, flflow.notes)  # result",
    "flflow.divisor = 0\nflflow.run()  # failing",
    "class Hidden(Study):\n    pass\n\nf = Hidden()\nf.runtime = flflow.runtime\nf.run()  # hidden",
    "import threading\n\nRATE = threading.Lock()\nflflow.run()  # unexported",
    """
    RATE = 0.5
    saved = open("study.ipynb").read()
    open("study.ipynb", "w").write(saved.replace("+ self.bonus", "- self.bonus"))
    flflow.run()  # unsaved
    """,
]


def certify(folder, *names):
    """Writes NAME.key and NAME.crt from an authority `root`, as an operator's own tools would."""
    now = datetime.now(UTC)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("root", *names)}
    for name, key in keys.items():
        certificate = (
            x509.CertificateBuilder()
            .issuer_name(x509.Name.from_rfc4514_string("CN=root"))
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.BasicConstraints(name == "root", None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .sign(keys["root"], hashes.SHA256())
        )
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(Encoding.PEM))
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (folder / f"{name}.key").write_bytes(private)


def start_node(stack, tls, folder, config, text, *command):
    folder.mkdir()
    for name, content in (SITE_FILES | {config: text}).items():
        (folder / name).write_text(textwrap.dedent(content) if "\n" in content else content)
    ready, theirs = os.pipe()
    stack.callback(os.close, ready)
    own = ["-rc", "../root.crt", "-pk", f"../{folder.name}.key", "-oc", f"../{folder.name}.crt"]
    flags = *(own if tls else ["--disable-tls"]), "-c", config, "--parent-fd", str(theirs)
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "convoyfl", *command, *flags], cwd=folder, pass_fds=[theirs]
    )
    os.close(theirs)
    stack.enter_context(process)
    stack.callback(process.terminate)
    assert os.read(ready, 1)


@pytest.fixture(scope="module", params=[False, True], ids=["without TLS", "own authority"])
def outputs(request, tmp_path_factory):
    """Runs the study, and gives a function from the end of a cell's source to its outputs."""
    root, tls = tmp_path_factory.mktemp("study"), request.param
    certify(root, "localhost", "North", "South", "me")
    files = {"cert_chain": "../root.crt", "api_private_key": "../me.key", "api_cert": "../me.crt"}
    with ExitStack() as stack:
        port = hold_port(stack)
        director, envoy = DIRECTOR_YAML.format(port=port), ENVOY_YAML.format(port=port)
        start = partial(start_node, stack, tls)
        start(root / "localhost", "director.yaml", director, "director", "start")
        for name in ("North", "South"):
            start(root / name, "envoy_config.yaml", envoy, "envoy", "start", "-n", name)
        (desk := root / "desk").mkdir()
        (desk / "scaling.py").write_text("def double(x):\n    return 2 * x\n")
        given = {"PORT": port, "FILES": files if tls else {}, "USES_TLS": tls}
        cells = [re.sub("|".join(given), lambda word: repr(given[word[0]]), c) for c in STUDY]
        notebook = save(desk / "study.ipynb", cells)
        NotebookClient(notebook, allow_errors=True, timeout=120).execute(cwd=desk)
    return lambda end: next(c.outputs for c in notebook.cells if c.source.endswith(end))


def text_of(outputs):
    parts = (o.get("text") or o.get("evalue") or o.data["text/plain"] for o in outputs)
    return "".join(parts)


def test_a_notebook_and_yaml_files_in_openfls_style_run_on_a_federation(outputs):
    submission = text_of(outputs("federated_runtime\nflflow.run()"))
    assert text_of(outputs("# result")) == (
        "108.0 True ['from a dict', 'data.csv and a file']\n"
    ), submission
    assert "['North', 'South']" in text_of(outputs("get_envoys()"))
    assert "RATE = 0.5" in submission


def test_progress_is_one_live_line_and_the_run_shows_as_a_table(outputs):
    shown = outputs("federated_runtime\nflflow.run()")
    (progress,) = [each for each in shown if each.output_type == "display_data"]
    assert progress.data["text/plain"] == "completed, 2 joined"
    assert "joined round 2" in text_of(shown)
    assert ">completed</td>" in shown[-1].data["text/html"]


def test_a_traceback_names_the_cell_and_its_line(outputs):
    error = outputs("# failing")[-1]
    lines = textwrap.dedent(STUDY[3]).strip("\n").splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "// self.divisor" in text)
    assert error.ename == "ExperimentFailed"
    assert f'study.ipynb", cell 4, line {line}, in join\n    self.round += 1 //' in error.evalue


@pytest.mark.parametrize(
    ("cell", "cause", "cure"),
    [
        ("# hidden", "needs 'Hidden'", "#| export"),
        ("# unexported", "needs 'RATE'", "#| export"),
        ("# unsaved", "Study.end in study.ipynb is not what the kernel", "Save the notebook"),
    ],
)
def test_what_the_saved_notebook_lacks_is_caught_at_submission(outputs, cell, cause, cure):
    (error,) = outputs(cell)
    assert error.ename == "FlowError"
    assert cause in error.evalue
    assert cure in error.evalue
