"""What importing the package loads, and that the Auto classes know it in any order of imports."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import relit_hf

HEAVY = "{'torch', 'transformers', 'datasets', 'pandas', 'pyarrow'}"


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "script",
    [
        "import relit_hf, relit_hf.problems, relit_hf.text.tokenize_rows",
        "from relit_hf.cli.main import main\ntry: main(['train', '--help'])\nexcept SystemExit: pass",
        "from relit_hf.reading import stream_split; from relit_hf.rows import to_rows\n"
        "assert to_rows(stream_split('rows.csv'))[0].answer == 'yes'",
    ],
    ids=["import", "help", "rows"],
)
def test_import_loads_no_large_library(script):
    Path("rows.csv").write_text("question,answer\nWhy?,yes\n")
    assert run_python(f"{script}\nimport sys; print({HEAVY} & set(sys.modules))").endswith("set()\n")


@pytest.mark.parametrize(
    "imports",
    [
        "import relit_hf; from transformers import AutoModel",
        "from transformers import AutoModel; import relit_hf",
        # LlamaForCausalLM imports the Auto classes halfway through its own import.
        pytest.param("import relit_hf; from transformers import LlamaForCausalLM, AutoModel", marks=pytest.mark.slow),
        pytest.param("from relit_hf import ReLITConfig; from transformers import AutoModel", marks=pytest.mark.slow),
    ],
)
def test_auto_classes_load_adapter_in_any_import_order(imports, adapter_directory):
    script = f"{imports}; print(type(AutoModel.from_pretrained({str(adapter_directory)!r})).__name__)"
    assert run_python(script) == "ReLITForCausalLM\n"


def test_public_names_exist():
    assert all(getattr(relit_hf, name) for name in relit_hf.__all__) and "answer" in dir(relit_hf)


def test_subpackage_init_files_import_nothing():
    files = set(Path(relit_hf.__file__).parent.glob("*/**/__init__.py"))
    files.remove(Path(relit_hf.__file__).parent / "problems" / "__init__.py")  # users import the generators from it
    assert len(files) > 10 and all(len(ast.parse(file.read_text()).body) == 1 for file in files)  # the docstring


@pytest.mark.skipif(not os.environ.get("RELIT_WHEEL"), reason="the install is editable")
def test_wheel_provides_package_and_command():
    assert "site-packages" in Path(relit_hf.__file__).parts
    assert run_python("import relit_hf; print(relit_hf.__file__)").strip() == relit_hf.__file__
    done = subprocess.run([Path(sys.executable).with_name("relit"), "--version"], capture_output=True, text=True)
    assert done.stdout.strip() == relit_hf.__version__
