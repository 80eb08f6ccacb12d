// Command collector runs the OpenTelemetry Collector's own OTLP receiver on the address that it is given, and prints
// each profile that arrives as a line of JSON.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"slices"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/pdata/pcommon"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
	"go.opentelemetry.io/collector/receiver/xreceiver"
)

type object = map[string]any

// frames describes a sample's stack, root first.
func frames(sample pprofile.Sample, dictionary pprofile.ProfilesDictionary) []object {
	var all []object
	for _, index := range dictionary.StackTable().At(int(sample.StackIndex())).LocationIndices().All() {
		location := dictionary.LocationTable().At(int(index))
		line, mapping := location.Lines().At(0), dictionary.MappingTable().At(int(location.MappingIndex()))
		function := dictionary.FunctionTable().At(int(line.FunctionIndex()))
		all = append(all, object{
			"name":    dictionary.StringTable().At(int(function.NameStrindex())),
			"file":    dictionary.StringTable().At(int(function.FilenameStrindex())),
			"line":    line.Line(),
			"mapping": attributes(mapping, dictionary),
		})
	}
	slices.Reverse(all)
	return all
}

func describe(profile pprofile.Profile, dictionary pprofile.ProfilesDictionary) object {
	var samples []object
	for _, sample := range profile.Samples().All() {
		samples = append(samples, object{
			"frames":     frames(sample, dictionary),
			"attributes": attributes(sample, dictionary),
			"value":      sample.Values().At(0),
		})
	}
	return object{
		"type":     dictionary.StringTable().At(int(profile.SampleType().TypeStrindex())),
		"unit":     dictionary.StringTable().At(int(profile.SampleType().UnitStrindex())),
		"time":     uint64(profile.Time()),
		"duration": profile.DurationNano(),
		"period":   profile.Period(),
		"samples":  samples,
	}
}

func attributes(owner interface{ AttributeIndices() pcommon.Int32Slice }, dictionary pprofile.ProfilesDictionary) object {
	all := object{}
	for _, index := range owner.AttributeIndices().All() {
		attribute := dictionary.AttributeTable().At(int(index))
		all[dictionary.StringTable().At(int(attribute.KeyStrindex()))] = attribute.Value().AsRaw()
	}
	return all
}

func printProfiles(_ context.Context, request pprofile.Profiles) error {
	for _, resource := range request.ResourceProfiles().All() {
		for _, scope := range resource.ScopeProfiles().All() {
			for _, profile := range scope.Profiles().All() {
				described := describe(profile, request.Dictionary())
				described["resource"] = resource.Resource().Attributes().AsRaw()
				if err := json.NewEncoder(os.Stdout).Encode(described); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	factory := otlpreceiver.NewFactory().(xreceiver.Factory)
	config := factory.CreateDefaultConfig()
	must(confmap.NewFromStringMap(object{"protocols": object{"http": object{"endpoint": os.Args[1]}}}).Unmarshal(config))
	consumer, err := xconsumer.NewProfiles(printProfiles)
	must(err)
	receiver, err := factory.CreateProfiles(context.Background(), receivertest.NewNopSettings(factory.Type()), config, consumer)
	must(err)
	must(receiver.Start(context.Background(), componenttest.NewNopHost()))
	select {}
}
