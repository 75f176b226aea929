package network

import (
	"errors"
	"os"
	"slices"
	"strings"

	"muster/pb"
)

// Outbound access and published ports need the host to forward what arrives on its links. Turning that on for the whole
// host would make it a router between its networks. So on a host that forwards nothing, the node turns it on link by
// link, and its rules drop all from those links that is not for a router of Muster's.

func forwardingSetting(link string) string { return "ipv4/conf/" + link + "/forwarding" }

func isForwarding(link string) bool { return sysctl(forwardingSetting(link)) == "1" }

// linksToGuard returns the links that forward, or are to, only because the node needs them to. guarded is its last result.
func linksToGuard(guarded []string) []string {
	if isForwarding("all") {
		return nil // Someone else has asked for it, as Docker does, and has rules of their own.
	}
	var links []string
	entries, _ := os.ReadDir(sysctlDir + "ipv4/conf") // Without it, nothing can be turned on.
	for _, entry := range entries {
		name := entry.Name()
		isOthers := !slices.Contains([]string{"all", "default", "lo"}, name) && !strings.HasPrefix(name, hostNamePrefix)
		if isOthers && (!isForwarding(name) || slices.Contains(guarded, name)) {
			links = append(links, name)
		}
	}
	return links
}

// setForwarding takes "1" or "0".
func setForwarding(links []string, value string) error {
	var errs []error
	for _, link := range links {
		if err := setSysctl(forwardingSetting(link), value); !errors.Is(err, os.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// guardLinks notes the links to guard, and has them forward. They are on disk and in the rules
// before that, so that no later agent takes one for a link that someone else has turned on.
func (m *Manager) guardLinks() error {
	m.mu.Lock()
	links := linksToGuard(m.state.GuardedLinks)
	m.state.GuardedLinks = links
	m.mu.Unlock()
	lacksThem := func(saved, _ *pb.NetworkState) bool { return !slices.Equal(saved.GuardedLinks, links) }
	if err := m.saveIf(lacksThem); err != nil {
		return err
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.applyLocked(); err != nil {
		return err
	}
	return setForwarding(links, "1")
}
