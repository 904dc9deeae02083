import pytest

from vecenv.bytecode import Access, accesses


def read(body):
    scope = {}
    exec(f"def outer(cell):\n def method(self, x, y):\n  {body}\n return method", scope)
    return accesses(scope["outer"](None).__code__)


@pytest.mark.parametrize(
    "body, root, path, change",
    [
        ("return A.b.c", "global", "A.b.c", None),
        ("return A.b(x, y).c", "global", "A.b", None),
        ("global A; A = x", "global", "A", "name"),
        ("global A; del A", "global", "A", "name"),
        ("A.b = x", "global", "A.b", "name"),
        ("A.b += x", "global", "A.b", "name"),
        ("A[x] = y", "global", "A", "item"),
        ("A[x, y] += 1", "global", "A", "item"),
        ("A[x:y] = ()", "global", "A", "item"),
        ("A[x:y] *= 2", "global", "A", "item"),
        ("A[:] = x", "global", "A", "item"),
        ("A[len(x)][y] = 1", "global", "A", "item"),
        ("A[x].b = y", "global", "A", "item"),
        ("del A[x]", "global", "A", "item"),
        ("x[A] = y", "global", "A", None),
        ("x[y] = A", "global", "A", None),
        ("x.b = A", "global", "A", None),
        ("return A < x < y", "global", "A", None),
        ("return (A or x).b", "global", "A", None),
        ("nonlocal cell; cell = x", "cell", "cell", "name"),
        ("cell.b[x] = y", "cell", "cell.b", "item"),
        ("self.a = x", "self", "self.a", "name"),
        ("x = y; self.a.b = x", "self", "self.a.b", "name"),
        ("type(self).count += 1", "self", "self.__class__.count", "name"),
        ("return [self.a for _ in x]", "self", "self.a", None),
        ("import m; m.a = x", "module", "m.a", "name"),
        ("from m import a; a[x] = y", "module", "m.a", "item"),
    ],
)
def test_a_name_and_its_change_are_found(body, root, path, change):
    found = [each for each in read(body) if each.path[0] == path.partition(".")[0]]
    assert found == [Access(root, tuple(path.split(".")), change)]


def test_a_mutator_counts_as_a_change_on_request():
    (access,) = read("A.b.append(x)")
    assert access.change is None
    assert access.counting_mutators() == Access("global", ("A", "b"), "item")
