//! The figures of a node or a master, as Prometheus metrics.

use blockwire::master::MasterStats;
use blockwire::net::NetStats;
use blockwire::shuffle_service::ServiceStats;
use blockwire::{ActivityStats, Latency, Membership, NodeStatus, Operation, StoreStats};
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

#[derive(Default)]
pub struct Metrics(pub Vec<MetricFamily>);

impl Metrics {
    pub fn of_node(NodeStatus { store, traffic, activity, membership, .. }: &NodeStatus) -> Self {
        let mut metrics = Self::of_traffic(traffic);
        let is = |state| (*membership == Some(state)).into();
        metrics.gauge(
            "registered",
            "Whether the master lists this node, and it is not leaving.",
            is(Membership::Registered),
        );
        metrics.gauge(
            "leaving",
            "Whether this node is handing its blocks over.",
            is(Membership::Leaving),
        );
        metrics.add_store(store);
        metrics.add_activity(activity, traffic);
        metrics
    }

    pub fn of_master(stats: &MasterStats, traffic: &NetStats) -> Self {
        let mut metrics = Self::of_traffic(traffic);
        metrics.gauge("master_nodes", "Live nodes.", stats.nodes);
        metrics.gauge(
            "master_leaving_nodes",
            "Nodes that are handing their blocks over.",
            stats.leaving_nodes,
        );
        metrics.gauge("master_copies", "Copies of blocks on the live nodes.", stats.copies);
        metrics.gauge(
            "master_blocks_lacking_copies",
            "Blocks that wait for a copy to be made again.",
            stats.blocks_lacking_copies,
        );
        metrics.gauge(
            "master_complete",
            "Whether every node that may be alive has listed its blocks.",
            stats.is_complete.into(),
        );
        metrics.counter(
            "master_nodes_lost_total",
            "Nodes dropped for their silence.",
            stats.nodes_lost as f64,
        );
        metrics
    }

    pub fn of_shuffle_service(stats: &ServiceStats) -> Self {
        let mut metrics = Self::default();
        for (name, help, count) in [
            ("blocks", "Blocks sent. A batch counts each of its reducers.", stats.blocks),
            ("chunks", "The chunks that they went in.", stats.chunks),
            ("bytes", "Their bytes.", stats.bytes),
            ("removed_files", "Files that drivers have had deleted.", stats.files_removed),
            ("failures", "Calls and streams answered with a failure.", stats.failures),
            ("accepted_connections", "Connections accepted.", stats.connections_accepted),
            (
                "encrypted_connections",
                "Those of them that were encrypted.",
                stats.connections_encrypted,
            ),
            (
                "dropped_connections",
                "Connections closed for bad bytes, a limit or a lack of resources.",
                stats.connections_dropped,
            ),
        ] {
            metrics.counter(&format!("shuffle_{name}_total"), help, count as f64);
        }
        metrics.gauge("shuffle_connections", "Open connections.", stats.connections);
        metrics.gauge(
            "shuffle_registered_executors",
            "Executors whose files can be served.",
            stats.registered_executors,
        );
        metrics.gauge("shuffle_index_bytes", "Indexes in memory.", stats.index_bytes);
        metrics.gauge(
            "shuffle_buffered_bytes",
            "Requests, and blocks that wait to be written.",
            stats.buffered_bytes,
        );
        metrics.gauge("shuffle_open_files", "Files that are kept open.", stats.open_files);
        let latencies = [("fetch", stats.fetch_latency), ("register", stats.register_latency)]
            .map(|(name, latency)| labelled(histogram(latency), "operation", name));
        metrics.add(
            "shuffle_duration_seconds",
            "How long whole fetches and registrations take.",
            MetricType::HISTOGRAM,
            latencies,
        );
        metrics
    }

    fn of_traffic(traffic: &NetStats) -> Self {
        let mut metrics = Self::default();
        let both = |sent, received| [("sent", sent), ("received", received)];
        metrics.counters(
            "network_bytes_total",
            "Bytes on sockets.",
            "direction",
            both(traffic.bytes_sent, traffic.bytes_received),
        );
        metrics.counters(
            "messages_total",
            "Requests and acks.",
            "direction",
            both(traffic.messages_sent, traffic.messages_received),
        );
        metrics.counter(
            "timeouts_total",
            "Requests whose ack did not come in time.",
            traffic.timeouts as f64,
        );
        metrics.counter(
            "error_acks_total",
            "Requests answered with an error, those for missing blocks included.",
            traffic.requests_failed as f64,
        );
        metrics.counter(
            "rejected_connections_total",
            "Connections closed for bad bytes, a failed login or a broken limit.",
            traffic.connections_rejected as f64,
        );
        metrics.gauge(
            "peers",
            "Peers with a connection or unfinished business.",
            traffic.peers as u64,
        );
        metrics.gauge(
            "pending_requests",
            "Requests that wait for an ack.",
            traffic.pending_requests as u64,
        );
        metrics.gauge(
            "transit_bytes",
            "Bytes of requests that are arriving or unanswered.",
            traffic.transit_bytes as u64,
        );
        metrics
    }

    fn add_store(&mut self, store: &StoreStats) {
        let tiers = [("memory", store.memory), ("off_heap", store.off_heap), ("disk", store.disk)];
        self.gauges(
            "blocks",
            "Blocks in each tier.",
            "tier",
            tiers.map(|(name, tier)| (name, tier.blocks)),
        );
        self.gauges(
            "block_bytes",
            "Their bytes.",
            "tier",
            tiers.map(|(name, tier)| (name, tier.bytes)),
        );
        self.gauge("memory_budget_bytes", "The memory for blocks.", store.memory_budget);
        self.gauge("memory_used_bytes", "How much of it is taken.", store.memory_used);
        if let Some(quota) = store.disk_quota {
            self.gauge("disk_quota_bytes", "The most space that files may take.", quota);
        }
        self.gauge("disk_used_bytes", "The space that files take.", store.disk_used);
        self.gauge(
            "disk_free_bytes",
            "The space left on the file systems of the local directories.",
            store.disk_free,
        );
        self.counters(
            "reads_total",
            "Reads of this node's stores.",
            "result",
            [("hit", store.hits), ("miss", store.misses)],
        );
        self.counter(
            "evictions_total",
            "Blocks dropped from memory to make room.",
            store.evictions as f64,
        );
        self.counter(
            "spills_total",
            "Those of them that were written to disk first.",
            store.spills as f64,
        );
    }

    fn add_activity(
        &mut self,
        activity @ ActivityStats { refusals, .. }: &ActivityStats,
        traffic: &NetStats,
    ) {
        let causes = [
            ("memory", refusals.memory),
            ("quota", refusals.quota),
            ("disk", refusals.disk),
            ("leaving", refusals.leaving),
            ("removed", refusals.removed),
        ];
        self.counters("refused_puts_total", "Puts that the stores have refused.", "cause", causes);
        self.counter(
            "busy_requests_total",
            "Requests turned away as busy, which clients send again.",
            traffic.requests_busy as f64,
        );
        self.counter(
            "fetch_wait_seconds_total",
            "Time that consumers have waited for fetched blocks.",
            activity.fetch_wait.as_secs_f64(),
        );
        self.counter(
            "failovers_total",
            "Reads that a holder has failed.",
            activity.failovers as f64,
        );
        self.gauge(
            "blocks_to_copy",
            "Blocks that this node is copying to others, or has been told to.",
            activity.blocks_to_copy,
        );
        let latencies = Operation::ALL.iter().map(|&(operation, name)| {
            labelled(histogram(activity.latency(operation)), "operation", name)
        });
        self.add(
            "operation_duration_seconds",
            "How long operations take.",
            MetricType::HISTOGRAM,
            latencies,
        );
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.add(name, help, MetricType::GAUGE, [gauge(value)]);
    }

    fn counter(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, MetricType::COUNTER, [counter(value)]);
    }

    fn gauges<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: [(&str, u64); N],
    ) {
        self.add(
            name,
            help,
            MetricType::GAUGE,
            values.map(|(text, value)| labelled(gauge(value), label, text)),
        );
    }

    fn counters<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: [(&str, u64); N],
    ) {
        self.add(
            name,
            help,
            MetricType::COUNTER,
            values.map(|(text, value)| labelled(counter(value as f64), label, text)),
        );
    }

    fn add(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        metrics: impl IntoIterator<Item = Metric>,
    ) {
        let mut family = MetricFamily::default();
        family.set_name(format!("blockwire_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics.into_iter().collect());
        self.0.push(family);
    }
}

fn gauge(value: u64) -> Metric {
    let mut gauge = Gauge::default();
    gauge.set_value(value as f64);
    Metric::from_gauge(gauge)
}

fn counter(value: f64) -> Metric {
    let (mut metric, mut counter) = (Metric::default(), Counter::default());
    counter.set_value(value);
    metric.set_counter(counter);
    metric
}

fn histogram(Latency { counts, total, .. }: Latency) -> Metric {
    let (mut metric, mut histogram) = (Metric::default(), Histogram::default());
    let bucket = |(at, bound): (usize, &std::time::Duration)| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(bound.as_secs_f64());
        bucket.set_cumulative_count(counts[..=at].iter().sum());
        bucket
    };
    histogram.set_bucket(Latency::BOUNDS.iter().enumerate().map(bucket).collect());
    histogram.set_sample_count(counts.iter().sum());
    histogram.set_sample_sum(total.as_secs_f64());
    metric.set_histogram(histogram);
    metric
}

fn labelled(mut metric: Metric, name: &str, value: &str) -> Metric {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value.into());
    metric.set_label(vec![label]);
    metric
}
