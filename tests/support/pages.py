"""Reading pages in a real browser."""

HOSTILE = ["</script><script>document.title='pwned'</script><b>x</b>", "=1+1"]


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def rows(browser, table):
    script = """return [...document.querySelector(arguments[0]).tBodies[0].rows]
        .map(row => [...row.cells].map(cell => cell.textContent))"""
    return browser.execute_script(script, table)


def opened(browser, folder):
    browser.get((folder / "report.html").as_uri())
    assert browser.get_log("browser") == []
