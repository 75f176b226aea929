package dkron

import (
	"cmp"
	"net"
	"strconv"
	"strings"

	"muster/internal/job"
)

// convertTags reads tags of the forms "value" and "value:count". A node must have
// every tag, and the lowest count holds. With no count, the job runs on every node.
func (c converter) convertTags() *refusal {
	j := c.job
	j.NodeValues = map[string]string{}
	for _, tag := range c.entries("tags") {
		text, count, counted := splitCount(tag)
		if counted && (count < 1 || count > job.MaxCount) {
			return tag.refusef("the tag %.40q asks for %d nodes; a count is from 1 to %d", tag.key, count, job.MaxCount)
		}
		if counted {
			j.Count = min(count, cmp.Or(j.Count, count))
		}
		c.convertTag(tag, text)
	}
	j.EveryNode = j.Count == 0
	return nil
}

// splitCount takes a tag's value apart from its count, if it has one.
func splitCount(tag *value) (text string, count int, counted bool) {
	if _, _, err := net.SplitHostPort(tag.text); err == nil && tag.key == "rpc_addr" {
		return tag.text, 0, false // The number is a port.
	}
	colon := strings.LastIndexByte(tag.text, ':')
	count, err := strconv.Atoi(tag.text[colon+1:])
	if colon < 0 || err != nil {
		return tag.text, 0, false
	}
	return tag.text[:colon], count, true
}

// convertTag turns one tag into a test of a node. Dkron gives its nodes some tags by
// itself, and no node here has those as labels. So each becomes what it stood for.
func (c converter) convertTag(tag *value, text string) {
	j := c.job
	switch tag.key {
	case "dc":
		j.NodeValues["node.datacenter"] = text
		return
	case "rpc_addr":
		host, _, _ := net.SplitHostPort(text)
		j.NodeValues["attr.unique.network.ip-address"] = cmp.Or(host, text)
		return
	case "role":
		if text == "dkron" {
			return // Every node has it.
		}
	case "region":
		if text != "global" {
			c.Problemf(tag.line, "the tag region is left out, as a cluster is one region; submit %s to the cluster of %.40q", j.Name, text)
		}
		return
	case "version", "port", "expect", "bootstrap":
		c.Problemf(tag.line, "the tag %s is left out: it describes Dkron's own agent, so %s may run on more nodes", tag.key, j.Name)
		return
	case "server":
		c.Problemf(tag.line, "%s ran on Dkron's servers; give the nodes that take their place --label server=%.40s", j.Name, text)
	}
	j.NodeValues["meta."+tag.key] = text
}
