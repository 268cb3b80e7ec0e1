"""One simulated log in the shapes that sites keep it in."""

import json

import numpy as np

import ulter
from tests.helpers import corpus
from ulter.simulation import Users, simulate


def rows(impressions=1500, **options):
    options = {"users": Users(conversion=0.3), "prices": np.arange(1.0, 3001), "designs": {"swap": 0.5}, **options}
    table = simulate(corpus(), impressions, people=400, **options)
    return table.astype(dict.fromkeys(["impression_id", "query_id", "doc_id", "user_id", "intervention"], str))


def lists(table):
    whole = {name: (name, "first") for name in ("timestamp", "query_id", "user_id", "intervention")}
    beside = {name: (name, list) for name in ("original_position", "conversion_value")}
    pages = table.groupby("impression_id").agg(**whole, **beside, shown=("doc_id", list), flags=("click", list))
    clicked = [
        [doc for doc, flag in zip(*own, strict=True) if flag]
        for own in zip(pages["shown"], pages["flags"], strict=True)
    ]
    return pages.assign(clicked=clicked).reset_index()


def typed(**values):
    return [
        {
            "key": key,
            "value": {"string_value": value}
            if isinstance(value, str)
            else {"int_value": str(value), "string_value": None},
        }
        for key, value in values.items()
    ]


def ga4(table, with_ids=True):
    """As BigQuery writes JSON: integers as text, and "(not set)" for what was not sent."""
    for name, page in table.groupby("impression_id"):
        first, ids = page.iloc[0], {"impression_id": name} if with_ids else {}
        time = first["timestamp"].value // 1000
        event = {"user_pseudo_id": first["user_id"], "user_id": None, "device": {"category": "desktop"}}

        def item(row, **more):
            return {
                "item_id": row.doc_id,
                "item_list_name": "Search",
                "item_list_id": "(not set)",
                "item_list_index": str(row.position - 1),
                **more,
            }

        items = [item(row, item_params=typed(original_position=row.original_position - 1)) for row in page.itertuples()]
        params = typed(**ids, search_term=first["query_id"], intervention=first["intervention"])
        yield event | {"event_name": "page_view", "event_timestamp": str(time), "event_params": [], "items": []}
        yield event | {
            "event_name": "view_item_list",
            "event_timestamp": str(time),
            "event_params": params,
            "items": items,
        }
        for row in page[page["click"] == 1].itertuples():
            later = event | {"event_timestamp": str(time + 1000), "event_params": typed(**ids)}
            yield later | {"event_name": "select_item", "items": [item(row)]}
            if row.conversion:
                yield later | {"event_name": "purchase", "items": [item(row, item_revenue=row.conversion_value)]}


def algolia(table):
    for _, page in table.groupby("impression_id"):
        first, clicked, sold = page.iloc[0], page[page["click"] == 1], page[page["conversion"] == 1]
        time, event = first["timestamp"].value // 10**6, {"index": "products", "userToken": first["user_id"]}
        ours = {
            "query": first["query_id"],
            "intervention": first["intervention"],
            "original_position": page["original_position"].tolist(),
        }
        yield (
            event
            | ours
            | {"eventType": "view", "eventName": "Hits Viewed", "timestamp": time, "objectIDs": page["doc_id"].tolist()}
        )
        event |= {"timestamp": time + 5, "queryID": "43b15df305339e827f0ac0bdc5ebcaa7"}
        if len(clicked):
            yield event | {
                "eventType": "click",
                "eventName": "Hit Clicked",
                "objectIDs": clicked["doc_id"].tolist(),
                "positions": clicked["position"].tolist(),
            }
        if len(sold):
            prices = [{"price": str(value / 2), "quantity": 2} for value in sold["conversion_value"]]
            yield event | {
                "eventType": "conversion",
                "eventSubtype": "purchase",
                "eventName": "Bought",
                "objectIDs": sold["doc_id"].tolist(),
                "objectData": prices,
            }


def ubi(table):
    for name, page in table.groupby("impression_id"):
        first = page.iloc[0]
        event = {"query_id": name, "timestamp": first["timestamp"].isoformat(), "application": "shop"}
        attributes = {"intervention": first["intervention"], "original_positions": page["original_position"].tolist()}
        yield event | {
            "user_query": first["query_id"],
            "client_id": first["user_id"],
            "query_attributes": attributes,
            "query_response_hit_ids": page["doc_id"].tolist(),
        }
        for doc in page["doc_id"][page["click"] == 1]:
            yield event | {"action_name": "click", "event_attributes": {"object": {"object_id": doc}}}


def write_events(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def essence(log, label="value"):
    """A model that differs if any row, click, value or original position does."""
    model = ulter.train(log, ulter.calibrate(log, trust=False), "linear", label=label, context=False)
    return model.predict(corpus().frame())
