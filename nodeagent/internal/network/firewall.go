package network

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Docker and most firewalls drop all that the host forwards, which no other table can overrule. So this file lets the node's link through them.

const firewallTimeout = 10 * time.Second

// iptablesRules returns the arguments that describe each of the node's rules.
func iptablesRules(link string) [][]string {
	return [][]string{{"-i", link, "-j", "ACCEPT"}, {"-o", link, "-j", "ACCEPT"}}
}

// runIfPresent returns no output and no error on a host without the program.
func runIfPresent(program string, args ...string) (output []byte, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), firewallTimeout)
	defer cancel()
	output, err = exec.CommandContext(ctx, program, args...).CombinedOutput()
	if err == nil || errors.Is(err, exec.ErrNotFound) {
		return output, nil
	}
	return nil, fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(output))
}

func iptables(args ...string) ([]byte, error) {
	return runIfPresent("iptables", append([]string{"--wait"}, args...)...)
}

// allowForwarding adds the rules that are missing. They come first, but for the chain in which an operator has rules for containers.
func allowForwarding(link string) error {
	listing, err := iptables("--list-rules", "FORWARD")
	if listing == nil {
		return err
	}
	rules := slices.DeleteFunc(strings.Split(string(listing), "\n"), func(line string) bool { return !strings.HasPrefix(line, "-A ") })
	place := strconv.Itoa(slices.Index(rules, "-A FORWARD -j DOCKER-USER") + 2)
	for _, rule := range iptablesRules(link) {
		if !slices.Contains(rules, "-A FORWARD "+strings.Join(rule, " ")) {
			_, insertErr := iptables(append([]string{"--insert", "FORWARD", place}, rule...)...)
			err = errors.Join(err, insertErr)
		}
	}
	return err
}

func stopAllowingForwarding(link string) {
	for _, rule := range iptablesRules(link) {
		_, _ = iptables(append([]string{"--delete", "FORWARD"}, rule...)...) // It may not be there.
	}
}

// setFirewalldZone adds the link to the zone from which firewalld forwards everything, or removes it. It does nothing unless that runs.
func setFirewalldZone(verb, link string) error {
	if state, _ := runIfPresent("firewall-cmd", "--state"); state == nil {
		return nil
	}
	_, err := runIfPresent("firewall-cmd", "--zone", "trusted", verb, link)
	_, permanentErr := runIfPresent("firewall-cmd", "--permanent", "--zone", "trusted", verb, link)
	return errors.Join(err, permanentErr)
}
