"""Queries, panels and variables that the dashboards are made of."""

import json
import re
from collections.abc import Sequence
from urllib.parse import quote

from grafana_foundation_sdk.builders import barchart, bargauge, common, dashboard, prometheus, table, tempo, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.tempo import SearchTableType

from ledgerprobe.telemetry import names
from ledgerprobe.telemetry.names import Metric
from ledgerprobe.telemetry.prometheus.translation import metric_name

METRICS = options.DataSourceRef(type_val="prometheus", uid="${metrics}")
TRACES = options.DataSourceRef(type_val="tempo", uid="${traces}")
NOW, RANGE = "$__rate_interval", "$__range"
_VARIABLES = {
    "engine": names.ENGINE,
    "model": names.MODEL,
    "run": names.RUN,
    "rank": names.RANK,
    "phase": names.PHASE,
}


def label(attribute: str) -> str:
    return attribute.replace(".", "_")


def series_name(metric: Metric) -> str:
    """As Prometheus translates it by default."""
    return metric_name(metric) + ("_total" if metric.kind == "counter" else "")


def _pattern(variable: str) -> str:
    """Left to itself, Grafana escapes only a variable that takes several values. Backticks keep the backslashes."""
    return f"`${{{variable}:regex}}`"


def _matcher(variable: str) -> str:
    return f"{label(_VARIABLES[variable])}=~" + (_pattern(variable) if variable == "model" else f'"${variable}"')


def select(metric: Metric, phased: bool = True, suffix: str = "", **wanted: str) -> str:
    """The series that the dashboard's variables choose. Not every metric has a phase."""
    matchers = [_matcher(variable) for variable in _VARIABLES if phased or variable != "phase"]
    matchers += [f'{name}="{value}"' for name, value in wanted.items()]
    return f"{series_name(metric)}{suffix}{{{', '.join(matchers)}}}"


def grouped(operator: str, by: Sequence[str], expression: str) -> str:
    return f"{operator} by ({', '.join(map(label, by))}) ({expression})" if by else f"{operator}({expression})"


def rate(metric: Metric, *by: str, over: str = NOW, phased: bool = True, **wanted: str) -> str:
    return grouped("sum", by, f"rate({select(metric, phased, **wanted)}[{over}])")


def ratio(part: Metric, whole: Metric, *by: str, split: str | None = None, over: str = NOW, **wanted: str) -> str:
    """`part` for each of `whole`, over the ranks that know both. `split` divides the part alone."""
    ranks = (names.RUN, names.RANK, names.LIFE)
    knowing = f"rate({select(whole, **wanted)}[{over}]) and on ({', '.join(map(label, ranks))}) "
    divisor = grouped("sum", by, f"{knowing}rate({select(part, **wanted)}[{over}])")
    joined = f" on ({', '.join(map(label, by))}) group_left ()" if split else ""
    return f"{rate(part, *by, *filter(None, [split]), over=over, **wanted)} /{joined} ({divisor} > 0)"


def latest(metric: Metric, phased: bool = False) -> str:
    """Also of an engine that has stopped."""
    return f"last_over_time({select(metric, phased)}[{RANGE}])"


def quantile(share: float, *by: str) -> str:
    buckets = f"rate({select(names.STEP_DEVICE_DURATION, suffix='_bucket')}[{NOW}])"
    return f"histogram_quantile({share}, {grouped('sum', ('le', *by), buckets)})"


def legend(*attributes: str) -> str:
    return " ".join(f"{'rank ' * (name == names.RANK)}{{{{{label(name)}}}}}" for name in attributes)


def query(expression: str, name: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(METRICS).expr(expression).legend_format(name).range()


def _lettered(queries: Sequence[prometheus.Dataquery]) -> list[prometheus.Dataquery]:
    return [each.ref_id(chr(ord("A") + at)) for at, each in enumerate(queries)]


def graph(title: str, about: str, unit: str, *queries: prometheus.Dataquery, stacked: bool = False) -> timeseries.Panel:
    panel = timeseries.Panel().title(title).description(about).datasource(METRICS).unit(unit).span(12).height(8)
    panel.targets(_lettered(queries)).axis_soft_min(0).interval("30s")
    panel.legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(60)
    return panel.tooltip(tooltip)


def bars(title: str, about: str, unit: str, expression: str, name: str) -> bargauge.Panel:
    """Over the whole time range."""
    panel = bargauge.Panel().title(title).description(about).datasource(METRICS).unit(unit).span(12).height(8)
    panel.targets(_lettered([query(f"sort_desc({expression})", name).instant()]))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("blue"))
    return panel.orientation(options.VizOrientation.HORIZONTAL).display_mode(options.BarGaugeDisplayMode.BASIC)


def _as_table(expression: str) -> list[prometheus.Dataquery]:
    return _lettered([query(expression, "").instant().format(PromQueryFormat.TABLE)])


def _transform(name: str, **settings: object) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(id_val=name, options=settings)


def by_layer(title: str, about: str, unit: str, expression: str) -> barchart.Panel:
    layer = label(names.LAYER)
    panel = barchart.Panel().title(title).description(about).datasource(METRICS).unit(unit).span(12).height(8)
    # Labels are text, which would put layer 10 before layer 2. The chart's axis needs text again.
    steps = [
        _transform("convertFieldType", conversions=[{"targetField": layer, "destinationType": "number"}]),
        _transform("sortBy", sort=[{"field": layer}]),
        _transform("convertFieldType", conversions=[{"targetField": layer, "destinationType": "string"}]),
        _transform("organize", excludeByName={"Time": True}, renameByName={"Value": title}),
    ]
    panel.targets(_as_table(expression)).transformations(steps).x_field(layer).x_tick_label_spacing(40)
    panel.override_by_name(layer, [model.DynamicConfigValue(id_val="unit", value="string")])
    return panel.legend(common.VizLegendOptions().show_legend(False))


def facts(title: str, about: str, metric: Metric, *columns: str, phased: bool = False) -> table.Panel:
    """The attributes of an info metric."""
    headings = {label(name): name.removeprefix("ledgerprobe.").replace(names.MODEL, "model") for name in columns}
    order = {name: at for at, name in enumerate(headings)}
    tidy = _transform("organize", excludeByName={"Time": True, "Value": True}, renameByName=headings, indexByName=order)
    panel = table.Panel().title(title).description(about).datasource(METRICS).span(12).height(8)
    return panel.targets(_as_table(grouped("group", columns, latest(metric, phased)))).transformations([tidy])


def traceql(kind: str, *conditions: str, columns: Sequence[str] = ()) -> str:
    selection = f" | select({', '.join(f'span.{name}' for name in columns)})" if columns else ""
    return f"{{ {' && '.join((span_is(names.KIND, kind), *conditions))} }}{selection}"


def span_is(attribute: str, value: str) -> str:
    return f'span.{attribute} = "{value}"'


def chosen_spans(*variables: str) -> list[str]:
    return [f"span.{_VARIABLES[variable]} =~ {_pattern(variable)}" for variable in variables]


def linked_spans(*variables: str) -> list[str]:
    """The same for a link, where a value gets only one format: a URL's escapes, or a regular expression's.

    So the one model is matched exactly. The other variables may have several values, but hold plain words.
    """
    return [
        span_is(names.MODEL, "${model:percentencode}")
        if variable == "model"
        else f'span.{_VARIABLES[variable]} =~ "${{{variable}:pipe}}"'
        for variable in variables
    ]


def clicked(attribute: str) -> str:
    """Spans with the value that the clicked series has. Grafana's default escapes would leave `+` to mean a space."""
    value = f"${{__field.labels.{label(attribute)}:percentencode}}"
    return f"span.{attribute} = {value}" if attribute == names.RANK else span_is(attribute, value)


def traces(title: str, about: str, search: str) -> table.Panel:
    target = tempo.Dataquery().datasource(TRACES).ref_id("A").query_type("traceql").query(search).limit(20)
    panel = table.Panel().title(title).description(about).datasource(TRACES).span(24).height(9)
    return panel.with_target(target.table_type(SearchTableType.SPANS))


def link_to_traces(search: str) -> list[dashboard.DashboardLink]:
    pane = {
        "datasource": "${traces}",
        "queries": [{"refId": "A", "queryType": "traceql", "query": search}],
        "range": {"from": "${__from}", "to": "${__to}"},
    }
    # Grafana fills in variables only where they stand unescaped.
    parts = re.split(r"(\$\{[^}]+\})", json.dumps({"a": pane}, separators=(",", ":")))
    panes = "".join(part if at % 2 else quote(part, safe="") for at, part in enumerate(parts))
    link = dashboard.DashboardLink("Show its traces").type(model.DashboardLinkType.LINK)
    return [link.url(f"/explore?schemaVersion=1&panes={panes}")]


def new_dashboard(uid: str, title: str, about: str, one_model: bool) -> dashboard.Dashboard:
    board = dashboard.Dashboard(title).uid(f"ledgerprobe-{uid}").description(about).tags(["ledgerprobe"])
    board.time("now-1h", "now").refresh("30s").tooltip(model.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("ledgerprobe").type(model.DashboardLinkType.DASHBOARDS).tags(["ledgerprobe"])
    board.link(others.keep_time(True))
    board.with_variable(dashboard.DatasourceVariable("metrics").label("Metrics").type("prometheus"))
    board.with_variable(dashboard.DatasourceVariable("traces").label("Traces").type("tempo"))
    earlier: list[str] = []
    for name, attribute in _VARIABLES.items():
        source = series_name(names.STEP_TIME if name == "phase" else names.RANK_INFO)
        variable = dashboard.QueryVariable(name).label(name.capitalize()).datasource(METRICS)
        variable.query(f"label_values({source}{{{', '.join(earlier)}}}, {label(attribute)})")
        variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        variable.sort(model.VariableSort.NUMERICAL_ASC if name == "rank" else model.VariableSort.ALPHABETICAL_ASC)
        if name == "phase":
            variable.current(model.VariableOption(text="decode", value="decode"))
        elif not (one_model and name == "model"):
            variable.multi(True).include_all(True).all_value(".*")
            variable.current(model.VariableOption(text="All", value="$__all"))
        board.with_variable(variable)
        earlier.append(_matcher(name))
    return board
