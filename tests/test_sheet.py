import csv
import io

from tailwise.report.experiments import NumericCell, Sheet, render_sheet


def render_file(name, header, rows):
    sheet = Sheet(title="", method="", header=header, rows=rows, plots={})
    return render_sheet(sheet)[name].decode("utf-8-sig")


def test_csv_holds_means_and_margins_as_numbers():
    header = ["recipe", "difference", "few"]
    rows = [["=a", NumericCell(-1.25, 0.5), None], ["b", NumericCell(-0.01), NumericCell(3)]]
    assert list(csv.reader(io.StringIO(render_file("table.csv", header, rows)))) == [
        ["recipe", "difference", "difference margin", "few"],
        ["'=a", "-1.25", "0.5", ""],
        ["b", "-0.01", "", "3.0"],
    ]
    assert render_file("table.md", header, rows).splitlines()[2:4] == [
        "| =a | -1.2 ± 0.5 | - |",
        "| b | 0.0 | 3.0 |",
    ]


def test_latex_keeps_text_as_text():
    lines = render_file("table.tex", ["name"], [["[1] a<b>|c"], ["*x--y\n\n50%"]]).splitlines()
    assert lines[3:5] == [
        r"{[}1{]} a\textless{}b\textgreater{}\textbar{}c \\",
        r"{*}x-{}-y 50\% \\",
    ]


def test_markdown_keeps_text_as_text():
    lines = render_file("table.md", ["name"], [["![a](b)|<i>\nc"]]).splitlines()
    assert lines[2] == r"| !\[a\](b)\|\<i\> c |"
