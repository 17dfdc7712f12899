from collections import Counter


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", ())
    outcomes = Counter(v for each in reports for n, v in each.user_properties if n == "program")
    for outcome, count in outcomes.most_common():
        terminalreporter.write_line(f"{count:5} programs were {outcome}")
