package control

import (
	"cmp"
	"context"
	"encoding/pem"
	"fmt"
	"iter"
	"strings"
	"time"

	"muster/internal/auth/pki"
	"muster/internal/base/textfmt"
	"muster/internal/job/redact"
	"muster/pb"
	"muster/store"
)

// This file is about the cluster's keys, and their rotation.

const (
	// maxOutdatedTokens bounds the tokens that a status lists.
	maxOutdatedTokens = 100
	// maxSecretsNamed bounds the names of each kind in what a removed member could have read.
	maxSecretsNamed = 50
)

func (s *Server) RotateKeys(ctx context.Context, req *pb.RotateKeysRequest) (*pb.RotateKeysResponse, error) {
	if err := checkRequestID(req.RequestId); err != nil {
		return nil, err
	}
	err := s.Store.RequestRotation(ctx, byCaller(ctx), store.NewRequestID(req.RequestId, "rotate keys"))
	return &pb.RotateKeysResponse{}, Status(err)
}

// describeKeys adds the authority to a status, and how its rotation stands.
func (s *Server) describeKeys(c *pb.ClusterStatus) {
	keys := s.Credentials()
	if ca, err := pki.NodeAuthority(keys); err == nil {
		_, expires := pki.Validity(ca)
		c.CaExpires = pb.Time(expires)
		c.Ca = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca}))
	}

	var rotation store.Rotation
	var tokens iter.Seq[store.Token]
	s.Store.View(func(state *store.State) {
		rotation = state.Rotation
		tokens = state.Tokens()
	})
	c.Keys = &pb.KeyStatus{Generation: keys.Generation, RotatedAt: keys.RotatedAt}
	if rotation.Active() || keys.Rotating() {
		text, blocked := s.RotationProgress()
		c.Keys.Rotation = cmp.Or(text, "rotating the keys")
		c.Keys.Blocked = blocked
	}
	if c.Keys.Blocked {
		c.Warnings = append(c.Warnings, &pb.Warning{
			Kind:    pb.Problem_etcd_member,
			Problem: "the cluster's keys are to be replaced, and that cannot go on",
			Cure:    c.Keys.Rotation,
		})
	}

	for t := range filter(tokens, isValid) {
		if t.KeyGeneration >= keys.Generation {
			continue
		}
		c.Keys.OutdatedTokenCount++
		if len(c.Keys.OutdatedTokens) < maxOutdatedTokens {
			c.Keys.OutdatedTokens = append(c.Keys.OutdatedTokens, tokenView(t))
		}
	}
}

func isValid(t store.Token) bool { return t.Expires.AsTime().After(time.Now()) }

// checkOpensState refuses keys that the state may have moved on from.
func (s *Server) checkOpensState(keys *pb.Credentials) error {
	var state *pb.KeyState
	s.Store.View(func(current *store.State) { state = current.Rotation.Keys })
	if state == nil || pki.HasAuthority(keys, state.CaHash) || pki.HasAuthority(keys.Next, state.CaHash) {
		return nil
	}
	return store.Refusal("the cluster's keys were replaced as the backup began; try again")
}

// exposureWarnings says which secrets a member could have read. New keys do not take back what it knows.
func (s *Server) exposureWarnings(node string) []string {
	var variables iter.Seq[*store.Variable]
	var jobs iter.Seq[*store.Job]
	var tokens iter.Seq[store.Token]
	var hasWebhook bool
	var absent []string
	s.Store.View(func(state *store.State) {
		variables = state.Variables()
		jobs = state.Jobs()
		tokens = state.Tokens()
		hasWebhook = state.Settings.GetNotifyUrl() != ""
		for _, n := range state.Nodes() {
			if !n.Online && n.Name != node {
				absent = append(absent, n.Name)
			}
		}
	})

	var paths, jobNames, tokenNames []string
	for v := range variables {
		paths = append(paths, qualified(v.Key.Namespace, v.Key.Path))
	}
	scanAll(s, jobs, func(_ *store.State, j *store.Job) {
		if redact.Of(versionsOf(j)...) != nil {
			jobNames = append(jobNames, qualified(j.Key.Namespace, j.Key.Name))
		}
	})
	for t := range filter(tokens, isValid) {
		if t.Role == pb.TokenRecord_member {
			tokenNames = append(tokenNames, cmp.Or(t.Name, t.ID))
		}
	}

	var secrets []string
	if len(paths) > 0 {
		secrets = append(secrets, "the variables "+textfmt.JoinFirst(paths, maxSecretsNamed))
	}
	if len(jobNames) > 0 {
		secrets = append(secrets, "the passwords, webhooks and sensitive variables in the jobs "+textfmt.JoinFirst(jobNames, maxSecretsNamed))
	}
	if hasWebhook {
		secrets = append(secrets, "the cluster's notify_url")
	}
	secrets = append(secrets, "any token that was used through it")
	warnings := []string{fmt.Sprintf("node %s could have read every job's file; %s. If it is in other hands, change those secrets",
		node, strings.Join(secrets, "; "))}
	if len(absent) > 0 {
		warnings = append(warnings, fmt.Sprintf("node %s can pose as the cluster to the nodes that are not connected, until those have the new keys; "+
			"if it is in other hands, cut it off before you start %s", node, textfmt.JoinFirst(absent, maxSecretsNamed)))
	}
	if len(tokenNames) > 0 {
		warnings = append(warnings, fmt.Sprintf("whoever has a member token can join again, and so get the new keys; "+
			"if node %s may have one of %s, end it with `muster token revoke`", node, textfmt.JoinFirst(tokenNames, maxSecretsNamed)))
	}
	return warnings
}
