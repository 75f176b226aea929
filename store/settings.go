package store

import (
	"cmp"
	"context"
	"net/url"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"muster/pb"
)

// What holds unless the cluster's settings say otherwise.
const (
	defaultKeepVersions       = 20
	defaultKeepRuns           = 100
	defaultReplaceMemberAfter = 5 * time.Minute
	defaultLogRetention       = 72 * time.Hour
)

// KeepVersions returns how many of each job's newest versions are kept.
func (s *State) KeepVersions() int {
	return int(cmp.Or(s.Settings.GetKeepVersions(), defaultKeepVersions))
}

// KeepRuns returns how many of each job's newest ended runs are kept.
func (s *State) KeepRuns() int { return int(cmp.Or(s.Settings.GetKeepRuns(), defaultKeepRuns)) }

// ReplaceMemberAfter returns how long a member's etcd may be dead before it is removed from etcd's members.
func (s *State) ReplaceMemberAfter() time.Duration {
	return cmp.Or(s.Settings.GetReplaceMemberAfter().AsDuration(), defaultReplaceMemberAfter)
}

// LogRetention returns how long after an alloc's end its logs are kept.
func (s *State) LogRetention() time.Duration {
	return cmp.Or(s.Settings.GetLogRetention().AsDuration(), defaultLogRetention)
}

// ACMEDirectory returns the URL of the authority that the ingress orders from, or "".
func (s *State) ACMEDirectory() string {
	return cmp.Or(pb.ACMEDirectories[s.Settings.GetAcmeDirectory()], s.Settings.GetAcmeDirectory())
}

func (s *State) preemptionOn() bool {
	return s.Settings == nil || s.Settings.Preemption == nil || *s.Settings.Preemption
}

// AllSettings returns the settings as they may be shown, with the defaults filled in.
func (s *State) AllSettings() *pb.Settings {
	return &pb.Settings{
		KeepVersions:       uint32(s.KeepVersions()),
		KeepRuns:           uint32(s.KeepRuns()),
		Preemption:         new(s.preemptionOn()),
		ReplaceMemberAfter: durationpb.New(s.ReplaceMemberAfter()),
		LogRetention:       durationpb.New(s.LogRetention()),
		NetworkRange:       s.NetworkRange().String(),
		AcmeDirectory:      new(s.Settings.GetAcmeDirectory()),
		AcmeEmail:          new(s.Settings.GetAcmeEmail()),
		NotifyUrl:          new(withoutSecrets(s.Settings.GetNotifyUrl())),
		NotifyOn:           s.notifyOn(),
		NotifyFormat:       cmp.Or(s.Settings.GetNotifyFormat(), pb.Notify_json),
	}
}

// withoutSecrets cuts a webhook's URL down to its scheme and its host.
func withoutSecrets(address string) string {
	u, err := url.Parse(address)
	if err != nil || address == "" {
		return ""
	}
	return u.Scheme + "://" + u.Host + pb.HiddenPath
}

func (s *State) setSettings(_ *keyParts, record *pb.Settings, revision int64, d *Delta) {
	s.Settings = record
	s.settingsRevision = revision
	d.markSettings()
}

// UpdateSettings writes the settings that are set in changed.
func (s *Store) UpdateSettings(ctx context.Context, act Attribution, changed *pb.Settings) error {
	return s.update(ctx, func(state *State, t *txn) error {
		changed := proto.CloneOf(changed)
		if err := state.checkNetworkRange(t, changed); err != nil {
			return err
		}
		state.updateSettings(t, act, changed)
		return nil
	})
}

func (s *State) updateSettings(t *txn, act Attribution, changed *pb.Settings) {
	settings := &pb.Settings{}
	proto.Merge(settings, s.Settings)
	// Two durations would be merged field by field.
	if changed.ReplaceMemberAfter != nil {
		settings.ReplaceMemberAfter = nil
	}
	if changed.LogRetention != nil {
		settings.LogRetention = nil
	}
	proto.Merge(settings, changed)
	// A client may send back the settings that it has read, and these two must not count as a use of the ingress.
	for _, text := range []**string{&settings.AcmeDirectory, &settings.AcmeEmail} {
		if *text != nil && **text == "" {
			*text = nil
		}
	}

	t.require(settingsKey, s.settingsRevision)
	t.put(settingsKey, settings)
	shown := proto.CloneOf(changed)
	if changed.NotifyUrl != nil {
		shown.NotifyUrl = new(withoutSecrets(*changed.NotifyUrl))
	}
	text, _ := marshal(shown) // put has reported any error
	s.logCluster(t, act, "settings changed: %s", text)
}
