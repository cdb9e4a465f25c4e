"""What holds for every page: refreshing, paging, the keyboard, a phone, and addresses."""

from urllib.parse import quote

from playwright.sync_api import expect

from tests.support.waiting import eventually

HIDE_TAB = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_every_page_loads_and_fits_a_phone(visitor, broker, api, name):
    visitor.log_in()
    visitor.expect_heading("Overview")
    long_name = name + "w" * 200
    channel = broker.channel()
    channel.queue_declare(long_name, arguments={"x-dead-letter-exchange": long_name})
    channel.basic_qos(prefetch_count=1)
    channel.basic_consume(long_name, lambda *_: None, consumer_tag=long_name)
    for _ in range(2):
        channel.basic_publish("", long_name, long_name)
    api.put(
        f"policies/%2F/{name}", json={"pattern": long_name, "definition": {"max-length": 9}}
    ).raise_for_status()
    open_channel = eventually(lambda: api.get("channels").json())[0]
    pages = {
        "findings": "Findings",
        "nodes": "Nodes",
        f"nodes/{broker.name}": broker.name,
        "queues": "Queues",
        f"queues/%2F/{long_name}": long_name,
        "exchanges": "Exchanges",
        f"queues/%2F/{long_name}/messages": long_name,
        "exchanges/%2F/amq.default": "(default exchange)",
        "exchanges/%2F/amq.topic/route?key=a": "amq.topic",
        "connections": "Connections",
        f"connections/{quote(open_channel['connection_details']['name'])}": open_channel[
            "connection_details"
        ]["name"],
        "channels": "Channels",
        f"channels/{quote(open_channel['name'])}": open_channel["name"],
        "policies": "Policies",
        f"policies/%2F/{name}": name,
        "vhosts": "Virtual hosts",
        "vhosts/%2F": "/",
        "users": "Users",
        "users/guest": "guest",
        "permissions": "Permissions",
        "limits": "Limits",
        "definitions": "Definitions",
        f"search?q={name}": f"Search for “{name}”",
        "": "Overview",
    }
    visitor.page.set_viewport_size({"width": 360, "height": 740})
    for path, heading in pages.items():
        visitor.open(path)
        visitor.expect_heading(heading)
        assert not visitor.main.get_by_role("alert").all_inner_texts(), path
        assert visitor.page.evaluate("document.documentElement.scrollWidth") == 360, path
        assert not {"undefined", "NaN", "null", "false"} & set(visitor.main.inner_text().split()), path
    visitor.press("Menu", visitor.page)
    visitor.page.get_by_role("link", name="Exchanges").click()
    visitor.expect_heading("Exchanges")


def test_a_long_list_is_paged_filtered_and_sorted_by_the_broker(console, broker, name):
    channel = broker.channel()
    for number in range(120):
        channel.queue_declare(f"{name}-{number:03}")
    channel.basic_publish("", f"{name}-077", "x")
    rows, search = console.main.locator("tbody tr"), console.main.get_by_label("Filter by name")

    with console.page.expect_response("**/api/queues?*") as response:
        console.open(f"queues?name={name}")
    assert len(response.value.json()["items"]) == 50
    console.press("Next")
    expect(console.main).to_contain_text("51–100 of 120")
    console.press("Ready")
    expect(rows.first).to_contain_text(f"{name}-077")

    console.main.get_by_label("Regex").check()
    search.fill(f"{name}-(1")
    expect(console.main.get_by_role("alert")).to_be_visible()
    search.press_sequentially("1[0-2])")
    expect(rows).to_have_count(3)
    console.open(f"queues?name={name}&page=99")
    expect(console.main).to_contain_text("101–120 of 120")


def test_a_refresh_brings_new_figures_and_leaves_forms_and_focus_alone(console, broker, name):
    channel = broker.channel()
    channel.queue_declare(name)
    console.open(f"queues/%2F/{name}")
    console.press("Publish")
    console.fill({"Body": "half a tho"})
    channel.basic_publish("", name, "x")
    expect(console.page.locator(".figures dd").first).to_have_text("1")
    console.page.keyboard.type("ught")
    expect(console.dialog.get_by_label("Body", exact=True)).to_have_value("half a thought")

    console.page.keyboard.press("Escape")
    console.await_refresh()
    expect(console.main.get_by_role("button", name="Publish")).to_be_focused()
    console.open("exchanges/%2F/amq.topic/route")
    console.main.get_by_label("Routing key").fill("order.")
    console.await_refresh()
    console.page.keyboard.type("new")
    expect(console.main.get_by_label("Routing key")).to_have_value("order.new")


def test_a_hidden_tab_asks_for_nothing_until_it_is_seen_again(visitor):
    page, asked = visitor.page, []
    page.clock.install()
    page.reload()
    visitor.log_in()
    visitor.expect_heading("Overview")
    page.evaluate(HIDE_TAB, True)
    with page.expect_response("**/api/findings"):
        visitor.open("limits")
    visitor.expect_heading("Limits")

    page.on("request", lambda request: asked.append(request.url))
    page.clock.run_for(60_000)
    page.evaluate("fetch('icon.svg').then(response => response.status)")
    assert asked == [f"{visitor.root}icon.svg"]
    with page.expect_request("**/api/findings"):
        page.evaluate(HIDE_TAB, False)


def test_figures_stay_and_are_called_old_while_the_broker_cannot_be_reached(console):
    console.page.context.set_offline(True)
    expect(console.main.get_by_role("alert")).to_contain_text(
        "The broker did not answer. What you see is from"
    )
    expect(console.figure("Ready")).to_be_visible()
    console.page.context.set_offline(False)
    expect(console.main.get_by_role("alert")).to_have_count(0)


def test_the_keyboard_alone_finds_and_opens_a_queue(console, broker, name):
    broker.channel().queue_declare(name)
    keyboard = console.page.keyboard
    keyboard.type(f"/{name}\n")
    expect(console.row(name)).to_be_visible()
    keyboard.press("Tab")
    keyboard.press("Enter")
    console.expect_heading(name)
    expect(console.main).to_be_focused()


def test_the_theme_follows_the_system_until_one_is_chosen(visitor):
    visitor.log_in()
    visitor.expect_heading("Overview")
    body = visitor.page.locator("body")
    light = body.evaluate("body => getComputedStyle(body).backgroundColor")
    visitor.page.emulate_media(color_scheme="dark")
    expect(body).not_to_have_css("background-color", light)
    visitor.page.get_by_label("Theme").select_option("light")
    visitor.page.reload()
    visitor.expect_heading("Overview")
    expect(body).to_have_css("background-color", light)


def test_a_bad_address_is_explained(console):
    for path, words in {
        "queues/%2F/no-such-queue": "It does not exist",
        "queues/%2F/%E0": "No such page",
        "queues/%2F/..": "A browser cannot address the name",
        "nowhere": "No such page",
    }.items():
        console.open(path)
        expect(console.main).to_contain_text(words)


def test_a_replicated_queue_shows_its_leader_and_which_members_are_online(console, api, name):
    api.put(f"queues/%2F/{name}", json={}).raise_for_status()
    replicas = {"leader": "a@one", "members": ["a@one", "b@two", "c@three"], "online": ["a@one", "b@two"]}
    queue = api.get(f"queues/%2F/{name}").json() | replicas | {"in_sync": ["a@one"], "failures_survivable": 0}
    console.page.route(f"**/api/queues/%2F/{name}?*", lambda route: route.fulfill(json=queue))

    console.open(f"queues/%2F/{name}")
    expect(console.main).to_contain_text("2 of 3 online")
    expect(console.card("Details")).to_contain_text("b@two behind")
    expect(console.card("Details")).to_contain_text("c@three offline")
    expect(console.card("Details").get_by_role("link", name="a@one")).to_have_count(2)


def test_a_node_that_is_down_is_shown_beside_the_others(console, api, broker):
    nodes = [*api.get("nodes").json(), {"name": "b@two", "running": False}]
    console.page.route("**/api/nodes", lambda route: route.fulfill(json=nodes))

    console.open("nodes")
    console.expect_heading("Nodes")
    expect(console.row("b@two")).to_contain_text("down")
    expect(console.row(broker.name)).to_contain_text("running")


def test_lists_narrow_to_a_vhost_until_it_is_gone(console, api, name):
    for path in (f"vhosts/{name}", f"queues/{name}/{name}-there", f"queues/%2F/{name}-here"):
        api.put(path, json={}).raise_for_status()
    console.open(f"queues?name={name}")
    expect(console.row(name)).to_have_count(2)
    console.page.get_by_label("Show virtual host").select_option(name)
    expect(console.row(name)).to_have_count(1)
    expect(console.row(name)).to_contain_text("-there")

    api.delete(f"vhosts/{name}").raise_for_status()
    console.open("exchanges")
    expect(console.row("amq.topic")).to_be_visible()
