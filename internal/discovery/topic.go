package discovery

import (
	"strconv"
	"strings"

	"muster/pb"
	"muster/store"
)

// Topic names something that can be watched.
type Topic struct {
	Kind pb.Query_Kind
	// Namespace is for variables only. A service is watched in every namespace.
	Namespace string
	// Name is a service's name in lower case, a cluster port's number, a variable's path, or a prefix of paths.
	Name string
}

// ServiceTopic returns the topic of a service's instances.
func ServiceTopic(name string) Topic {
	return Topic{Kind: pb.Query_service, Name: strings.ToLower(name)}
}

// ClusterPortTopic returns the topic of the instances that a cluster port leads to.
func ClusterPortTopic(port uint32) Topic {
	return Topic{Kind: pb.Query_cluster_port, Name: strconv.Itoa(int(port))}
}

// IngressTopic is that of the instances which have ingress blocks.
var IngressTopic = Topic{Kind: pb.Query_ingress}

// topicsOf returns those that have an instance.
func topicsOf(instance *pb.Instance) []Topic {
	topics := []Topic{ServiceTopic(instance.Name)}
	if len(instance.Ingress) > 0 {
		topics = append(topics, IngressTopic)
	}
	for port := range instance.ClusterPorts {
		topics = append(topics, ClusterPortTopic(port))
	}
	return topics
}

// topicState holds the subscriptions to one topic, and how far they have got.
// It is guarded by Publisher.mu.
type topicState struct {
	subscriptions store.Set[*subscription]
	// version counts the changes to the topic.
	version uint64
	// acks counts the subscriptions by the last version that each has
	// acknowledged. It keeps no zeros, so finding the slowest takes few steps
	// however many subscriptions there are.
	acks map[uint64]int
	// progress is closed when a version leaves acks. It is nil unless someone waits.
	progress chan struct{}
}

func newTopicState() *topicState {
	return &topicState{subscriptions: store.Set[*subscription]{}, acks: map[uint64]int{}}
}

// add enters a subscription. It counts as up to date, because it has been told
// nothing that could be out of date.
func (t *topicState) add(sub *subscription) {
	t.subscriptions.Add(sub)
	sub.acked = t.version
	t.acks[sub.acked]++
}

func (t *topicState) remove(sub *subscription) {
	delete(t.subscriptions, sub)
	t.releaseAck(sub.acked)
}

// ack records that a subscription has applied the topic as it was at a version.
func (t *topicState) ack(sub *subscription, version uint64) {
	t.acks[version]++
	t.releaseAck(sub.acked)
	sub.acked = version
}

// releaseAck counts one subscription fewer at a version.
func (t *topicState) releaseAck(version uint64) {
	t.acks[version]--
	if t.acks[version] > 0 {
		return
	}
	delete(t.acks, version)
	if t.progress != nil {
		close(t.progress)
		t.progress = nil
	}
}

// allAcked reports whether every subscription has acknowledged a version, or a later one.
func (t *topicState) allAcked(version uint64) bool {
	for acked := range t.acks {
		if acked < version {
			return false
		}
	}
	return true
}

// nextProgress returns a channel that is closed when allAcked may have changed.
func (t *topicState) nextProgress() <-chan struct{} {
	if t.progress == nil {
		t.progress = make(chan struct{})
	}
	return t.progress
}
