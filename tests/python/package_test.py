"""What the package has and needs, as it is installed."""

import ast
import ctypes
import importlib.resources
import subprocess
import sys
import unittest
from pathlib import Path

import jagrec
from jagrec import _native

DLRM = Path(__file__).parents[1] / "compatibility/release1/files/dlrm/model.safetensors"


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)


def public(names):
    return {name for name in names if not name.startswith("_")}


class PackageTest(unittest.TestCase):
    def test_importing_and_scoring_need_only_numpy(self):
        script = f"""
import sys
before = set(sys.modules)
import jagrec, jagrec._command
print(jagrec.load({str(DLRM)!r})([[0] * 13], {{f"cat_{{i}}": [i] for i in range(26)}}).shape)
print(*sorted({{name.partition(".")[0] for name in sys.modules.keys() - before}} - sys.stdlib_module_names))
"""
        done = run_python("-c", script)
        self.assertEqual((done.stdout, done.stderr), ("(1,)\njagrec numpy\n", ""))

    def test_the_module_is_the_command_and_an_error_is_one_line(self):
        done = run_python("-m", "jagrec", "inspect", __file__)
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertRegex(done.stderr, r"\Ajagrec: load: .*expected a safetensors file.*\n\Z")

    def test_is_typed_and_its_stub_lists_what_the_extension_has(self):
        files = importlib.resources.files(jagrec)
        self.assertTrue((files / "py.typed").is_file())
        stub = ast.parse((files / "_native.pyi").read_text())
        declared = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
        self.assertEqual(declared.keys() | {"Error"}, public(dir(_native)))
        for name, node in declared.items():
            if isinstance(node, ast.ClassDef):
                methods = [method.name for method in node.body if isinstance(method, ast.FunctionDef)]
                self.assertEqual(public(methods), public(dir(getattr(_native, name))), name)

    def test_the_extension_exports_the_bridges_functions_and_none_of_the_librarys(self):
        library = ctypes.CDLL(_native.__file__)
        self.assertTrue(hasattr(library, "jagrec_tensor_release"))
        self.assertFalse(hasattr(library, "_ZN6jagrec6detail8Executor7releaseEv"))


if __name__ == "__main__":
    unittest.main()
